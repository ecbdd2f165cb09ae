"""A real server process."""

import json
import queue
import re
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai


class Server:
    def __init__(self, process, url, key):
        self.process, self.url, self.key = process, url, key
        self.port = int(url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def chat(self, prompt="Hi", steer=None, **options):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        options = {"model": "tiny", "max_completion_tokens": 12, "seed": 3} | options
        return self.client.chat.completions.create(messages=messages, extra_body={"steer": steer}, **options)

    def send(self, path, body=None, **headers):
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers)) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name):
        lines = self.send("/metrics")[1].splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} stays at {self.metric(name)}"
            time.sleep(0.02)

    def wait_until_idle(self):
        self.wait_for("rewardsteer_searches_in_flight", 0)
        self.wait_for("rewardsteer_cache_slots_held", 0)


@contextmanager
def serve(*arguments, key=None, folder=None):
    command = [
        sys.executable,
        "-m",
        "rewardsteer",
        "serve",
        "--port",
        "0",
        "--served-name",
        "tiny",
        "--dtype",
        "float32",
    ]
    command += [*map(str, arguments), *(("--api-key", key) if key else ())]
    lines, log = queue.SimpleQueue(), []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder) as process:
        reader = threading.Thread(target=lambda: [lines.put(line) for line in process.stderr] and lines.put(None))
        reader.start()
        try:
            while not (found := re.search(r"Serving .* at (\S+)", line := lines.get(timeout=120) or "")):
                log.append(line)
                assert line, "".join(log)
            yield Server(process, found[1], key)
        finally:
            process.kill()
            reader.join()
