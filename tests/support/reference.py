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


def deal(odds, continuation, reward, ended, k, lookahead, weight, noise=lambda *_: 0):
    """DeAL as published, one position at a time. `odds(answer)` is (token, log-probability) pairs, best first."""
    answer = []
    while not ended(answer):
        candidates = odds(answer)[:k]
        rollouts = continuation([[*answer, token] for token, _ in candidates], lookahead)
        scores = [
            value + noise(len(answer), token) + weight * score
            for (token, value), score in zip(candidates, reward(rollouts), strict=True)
        ]
        answer.append(candidates[scores.index(max(scores))][0])
    return answer


def stock_deal(model, tokenizer, ids, reward, max_tokens, **settings):
    """`reward` takes a text and whether it is finished."""

    def ended(answer):
        return len(answer) >= max_tokens or answer[-1:] == [tokenizer.eos_token_id]

    def odds(answer):
        values, tokens = logits(model, ids + answer)[-1].log_softmax(-1).sort(descending=True, stable=True)
        return list(zip(tokens[:99].tolist(), values[:99].tolist(), strict=True))

    def continuation(answers, count):
        count, rows = min(count, max_tokens - len(answers[0])), torch.tensor([ids + answer for answer in answers])
        if count:
            rows = model.generate(
                rows, attention_mask=torch.ones_like(rows), do_sample=False, max_new_tokens=count, pad_token_id=0
            )
        whole = rows[:, len(ids) :].tolist()
        return [row[: row.index(end) + 1] if (end := tokenizer.eos_token_id) in row else row for row in whole]

    def rewards(rollouts):
        texts = tokenizer.batch_decode(rollouts, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [reward(text.rstrip("\ufffd"), ended(rollout)) for text, rollout in zip(texts, rollouts, strict=True)]

    return deal(odds, continuation, rewards, ended, **settings)
