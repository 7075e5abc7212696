"""An OpenAI-compatible server around transformers, on loopback, with switches for bugs and for bad answers."""

import base64
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

PAGE = 16


class Engine:
    """Healthy. A subclass makes a bug by changing one method."""

    def __init__(self, folder, dtype=torch.float32, **config):
        has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
        kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=dtype, **config)
        self.processor = AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.has_tower, self.seen, self.running, self.lock = has_tower, [], 0, threading.Lock()

    def chat(self, messages):
        """The forward's arguments."""
        pictures = []
        for message in messages if self.has_tower else []:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
            for part in (part for part in message["content"] if part["type"] == "image_url"):
                data = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
                pictures.append(Image.open(io.BytesIO(data)))
                part["type"] = "image"
        text = self.render(messages)
        if not pictures:
            return {"input_ids": self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]}
        inputs = self.processor(
            text=text, images=self.pictures(pictures), add_special_tokens=False, return_tensors="pt"
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def render(self, messages):
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def pictures(self, given):
        return given

    def cached(self, ids):
        """How many tokens an earlier request has left in whole pages."""
        shared = (
            next((i for i, (a, b) in enumerate(zip(ids, old, strict=False)) if a != b), len(old)) for old in self.seen
        )
        return min(max(shared, default=0), len(ids) - 1) // PAGE * PAGE

    def prefill(self, inputs):
        return self.model(**inputs, use_cache=True)

    def step(self, token, cache):
        return self.model(input_ids=token.view(1, 1), cache=cache, use_cache=True)

    @torch.no_grad()
    def generate(self, inputs, tokens):
        """The log-probabilities of the prompt's rows and of each step's."""
        self.running += 1
        time.sleep(0.02)  # as a scheduler waits to fill its batch
        with self.lock:
            output = self.prefill(inputs)
            self.seen.append(inputs["input_ids"][0].tolist())
            rows = [output.logits[0]]
            for _ in range(tokens - 1):
                output = self.step(rows[-1][-1].argmax(), output.cache)
                rows.append(output.logits[0])
        self.running -= 1
        return torch.cat(rows).float().log_softmax(-1)

    def in_two_parts(self, inputs, cut, positions=None, keeps_cache=True):
        ids = inputs["input_ids"]
        first = self.model(input_ids=ids[:, :cut], use_cache=True)
        rest = self.model(input_ids=ids[:, cut:], position_ids=positions, cache=first.cache if keeps_cache else None)
        rest.logits = torch.cat([first.logits, rest.logits], 1)
        return rest


class Server(ThreadingHTTPServer):
    """`style` is whose answers it gives: vllm's, llama's, or openai's with tokens as text and no other fields.

    `interfere(handler, body)` may answer a request itself, and then returns True.
    """

    def __init__(self, engine, style="vllm", interfere=lambda *_: False, has_completions=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.engine, self.style, self.interfere, self.has_completions = engine, style, interfere, has_completions
        self.url, self.received = f"http://127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, answer, **headers):
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def do_GET(self):
        self.reply(200, {"data": [{"id": "toy"}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.received.append((self.path, self.headers["Authorization"]))
        if server.interfere(self, body):
            return
        is_chat = self.path == "/v1/chat/completions"
        if not (is_chat or (self.path == "/v1/completions" and server.has_completions)):
            self.reply(404, {"error": {"message": "no such path"}})
        elif server.style == "openai" and "cache_salt" in body:
            self.reply(400, {"error": {"message": "Unrecognized request argument supplied: cache_salt"}})
        else:
            inputs = server.engine.chat(body["messages"]) if is_chat else {"input_ids": torch.tensor([body["prompt"]])}
            self.reply(200, self._answer(body, inputs, is_chat))

    def _answer(self, body, inputs, is_chat):
        engine, style, ids = self.server.engine, self.server.style, inputs["input_ids"][0].tolist()
        # Of equal logits, the one that `argmax` chooses comes first.
        values, tokens = engine.generate(inputs, body["max_tokens"]).sort(descending=True, stable=True)
        count = body["top_logprobs" if is_chat else "logprobs"]
        rows = [dict(zip(a[:count], b, strict=False)) for a, b in zip(tokens.tolist(), values.tolist(), strict=True)]
        of_prompt, generated = rows[: len(ids) - 1], rows[len(ids) - 1 :]

        def name(token):
            return f"token_id:{token}" if style == "vllm" else engine.tokenizer.decode([token])

        def entry(token, logprob):
            return {"token": name(token), "logprob": logprob} | ({"id": token} if style == "llama" else {})

        if is_chat or style == "llama":
            entries = [[entry(*each) for each in row.items()] for row in generated]
            choice = {"logprobs": {"content": [row[0] | {"top_logprobs": row} for row in entries]}}
        else:
            named = [{name(token): logprob for token, logprob in reversed(row.items())} for row in generated]
            choice = {"logprobs": {"tokens": [name(next(iter(row))) for row in generated], "top_logprobs": named}}
        if style == "vllm":
            choice["prompt_token_ids"] = ids
        if style == "vllm" and "prompt_logprobs" in body:
            choice["prompt_logprobs"] = [None, *({k: {"logprob": v} for k, v in row.items()} for row in of_prompt)]
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids), "completion_tokens": len(generated)}}
