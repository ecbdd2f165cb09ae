"""Stand-ins for servers that need a GPU, written from the sources of vLLM 0.36 and SGLang 1.0.

They run stock transformers, refuse fields that the real ones lack, and keep their awkward defaults and limits.
"""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from support import tiny

SAMPLING = {"n", "temperature", "top_k", "top_p", "min_p", "logit_bias", "stop_token_ids"}
SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


class Refusal(Exception):
    def __init__(self, status, message, **headers):
        self.status, self.message, self.headers = status, message, headers


class Mock:
    """`faults` are raised or called, one for each POST, before it is served."""

    owner = "someone"
    adapters = ()

    def __init__(self, model=None, key=None):
        self.model, self.key, self.tokenizer = model, key, tiny.tokenizer()
        self.calls, self.faults, self.in_flight, self.most_in_flight = [], deque(), 0, 0
        self._counting, mock = threading.Lock(), self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                try:
                    status, headers, reply = 200, {}, mock.handle(self, content and json.loads(content))
                except Refusal as refusal:
                    status, headers, reply = refusal.status, refusal.headers, {"error": {"message": refusal.message}}
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 512

            def handle_error(self, *_):
                pass

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def handle(self, request, body):
        if self.key and (given := request.headers.get("Authorization")) != f"Bearer {self.key}":
            raise Refusal(401, f"Incorrect key: {given}")
        route = getattr(self, "on" + request.path.replace("/", "_"), None)
        if route is None:
            raise Refusal(404, "Not found")
        with self._counting:
            self.calls.append((request.path, body))
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            fault = self.faults.popleft() if body and self.faults else None
        try:
            if isinstance(fault, Exception):
                raise fault
            if fault:
                fault(request)
            return route(body)
        finally:
            with self._counting:
                self.in_flight -= 1

    def on_v1_models(self, _):
        base = {"id": "served", "root": "elsewhere", "owned_by": self.owner, "max_model_len": 512}
        return {
            "data": [base, *(base | {"id": name, "parent": "served", "max_model_len": None} for name in self.adapters)]
        }

    @torch.no_grad()
    def decode(self, prompt, count, how, seed):
        """Each token, with the logits before and after the bias. The default min-p stands for a model's own."""
        tokens, generator = list(prompt), torch.Generator().manual_seed(seed)
        assert how["min_p"] == 0 and how["frequency_penalty"] == how["presence_penalty"] == 0
        assert 0 < how["top_p"] <= 1 and how["top_k"] != 0
        for _ in range(count):
            raw = self.model(torch.tensor([tokens])).logits[0, -1]
            biased = raw.clone()
            for token, bias in (how["logit_bias"] or {}).items():
                biased[int(token)] += bias
            seen = torch.tensor(tokens).unique()
            factor = how["repetition_penalty"]
            biased[seen] = torch.where(biased[seen] < 0, biased[seen] * factor, biased[seen] / factor)
            odds = how["temperature"] and (biased / how["temperature"]).softmax(0)
            tokens.append(
                int(torch.multinomial(odds, 1, generator=generator) if how["temperature"] else biased.argmax())
            )
            yield tokens[-1], raw, biased
            if tokens[-1] in how["stop_token_ids"]:
                return

    @torch.no_grad()
    def logits(self, tokens):
        return self.model.score(self.model.model(torch.tensor([tokens])).last_hidden_state[0, -1])


def only(body, fields):
    if unknown := body.keys() - fields:
        raise Refusal(400, f"Unknown fields {unknown}")


class Vllm(Mock):
    owner = "vllm"
    FIELDS = SAMPLING | {"model", "prompt", "add_special_tokens", "max_tokens", "seed", "logprobs"}
    FIELDS |= {"return_token_ids", "return_tokens_as_token_ids", "logprob_token_ids"}
    max_logprobs = 20

    def on_detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    def on_v1_completions(self, body):
        only(body, self.FIELDS)
        assert body["model"] == "served" and body["return_token_ids"] and body["return_tokens_as_token_ids"]
        if (top := body["logprobs"] or 0) > self.max_logprobs:
            raise Refusal(400, f"Requested sample logprobs of {top}, which is greater than max allowed: 20")
        tokens, tops = [], []
        for token, raw, _ in self.decode(body["prompt"], body["max_tokens"], body, body["seed"]):
            shown = [token, *(body.get("logprob_token_ids") or raw.topk(top).indices.tolist())]
            tokens.append(token)
            tops.append({f"token_id:{each}": float(raw.log_softmax(0)[each]) for each in shown})
        choice = {"token_ids": tokens, "logprobs": {"top_logprobs": tops} if top else None}
        return {"choices": [choice], "usage": {"prompt_tokens_details": None}}

    def on_classify(self, body):
        only(body, {"model", "input", "add_special_tokens", "use_activation"})
        logits = self.logits(body["input"])
        return {
            "data": [{"probs": (logits.sigmoid() if body.get("use_activation", True) else logits).tolist()}],
            "usage": {},
        }


class Sglang(Mock):
    owner = "sglang"

    def on_v1_detokenize(self, body):
        return {
            "text": self.tokenizer.decode(body["tokens"], skip_special_tokens=body.get("skip_special_tokens", True))
        }

    def on_generate(self, body):
        assert len(body["input_ids"]) < 512 - 6
        only(
            body,
            {"lora_path", "input_ids", "sampling_params", "return_logprob", "top_logprobs_num", "token_ids_logprob"},
        )
        only(how := body["sampling_params"], SAMPLING | {"max_new_tokens", "sampling_seed", "no_stop_trim"})
        tokens, info = [], {"cached_tokens": 1, "output_top_logprobs": [], "output_token_ids_logprobs": []}
        for token, _, biased in self.decode(body["input_ids"], how["max_new_tokens"], how, how.get("sampling_seed", 0)):
            odds = (biased / (how["temperature"] or 1)).log_softmax(0)  # after the bias, and tempered
            tokens.append(token)
            wanted = odds.topk(body["top_logprobs_num"]).indices.tolist(), body.get("token_ids_logprob") or []
            for key, shown in zip(("output_top_logprobs", "output_token_ids_logprobs"), wanted, strict=True):
                info[key].append([[float(odds[each]), each, None] for each in shown])
        return {"output_ids": tokens, "meta_info": info}

    def on_classify(self, body):
        only(body, {"input_ids", "lora_path"})
        return {"embedding": self.logits(body["input_ids"]).tolist(), "meta_info": {"cached_tokens": 0}}


class ChatApi(Mock):
    """`reply(body)` gives the text, or the probabilities of first tokens."""

    def __init__(self, reply, key=None):
        super().__init__(key=key)
        self.reply = reply

    def on_v1_chat_completions(self, body):
        fields = {"response_format", "frequency_penalty", "presence_penalty"}
        fields |= {"temperature", "top_p", "seed", "logprobs", "top_logprobs", "max_tokens", "max_completion_tokens"}
        only(body, {"model", "messages", *fields})
        reply, logprobs = self.reply(body), None
        if isinstance(reply, dict):
            tops = [{"token": token, "logprob": torch.tensor(p).log().item()} for token, p in reply.items()]
            reply = max(reply, key=reply.get)
            logprobs = {"content": [{"token": reply, "top_logprobs": tops}]}
        choice = {"message": {"content": reply}, "finish_reason": "stop", "logprobs": logprobs}
        return {"choices": [choice], "usage": {"total_tokens": 7}}


class Ollama(ChatApi):
    """It reads only the last 40 characters, unless its own route is told not to."""

    def __init__(self):
        super().__init__(lambda body: body["messages"][-1]["content"][-40:])

    def on_v1_chat_completions(self, body):
        return super().on_v1_chat_completions(body) | {"system_fingerprint": "fp_ollama"}

    def on_api_chat(self, body):
        only(
            body, {"model", "messages", "options", "stream", "truncate", "shift", "format", "logprobs", "top_logprobs"}
        )
        assert body["stream"] is False
        if body.get("truncate") is False and len(body["messages"][-1]["content"]) > 40:
            raise Refusal(400, "the input length exceeds the context length")
        return {
            "message": {"content": self.reply(body)},
            "done_reason": "stop",
            "prompt_eval_count": 3,
            "eval_count": 4,
        }
