"""The right answers, from stock transformers alone."""

import torch


def chat_ids(tokenizer, prompt, response=None):
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if response is not None:
        chat.append({"role": "assistant", "content": response})
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=response is None)
    return tokenizer.encode(text, add_special_tokens=False)


def greedy(model, ids, max_tokens, **options):
    inputs = torch.tensor([ids], device=model.device)
    options = {"do_sample": False, "max_new_tokens": max_tokens, "pad_token_id": 0} | options
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)[0, len(ids) :].tolist()


@torch.no_grad()
def logits(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0]


def chat_score(model, tokenizer, prompt, response):
    return logits(model, chat_ids(tokenizer, prompt, response))[0].item()
