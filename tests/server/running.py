"""Starts `qdequant serve` on a loopback port of its own, and talks to it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time

import anthropic
import numpy as np
import openai
from gguf import TokenType
from prometheus_client.parser import text_string_to_metric_families

from tests.models import samples, vocabularies
from tests.support import ROOT

CONTEXT = 2**17
PATIENCE = 120
TEMPLATE = """\
{%- if tools -%}
<|im_start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif -%}
{%- for message in messages -%}
{%- if message.role == "system" and not loop.first %}{{ raise_exception("the system must speak first") }}{% endif -%}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}

<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor -%}
<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}{{ greeting or "" }}"""
VOCABULARY = vocabularies.with_tokens(
    vocabularies.byte_level("qwen2"), ["<tool_call>", "</tool_call>"], TokenType.USER_DEFINED
)
TOKENS = VOCABULARY["tokenizer.ggml.tokens"]


def write_model(path, **metadata):
    ends = np.random.default_rng(0).normal(size=(2, len(TOKENS), 64)).astype(np.float32)
    tensors = {"token_embd.weight": ends[0], "output.weight": ends[1] / 4, "rope_freqs.weight": None}
    settings = {"llama.context_length": CONTEXT, "tokenizer.chat_template": TEMPLATE}
    return samples.write("llama", path, metadata=VOCABULARY | settings | metadata, tensors=tensors)


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, path, *flags, scripted=True, **environment):
        self._path, self._log = path, path.with_suffix(".log")
        command = [sys.executable, "-m", "tests.server.scripted" if scripted else "qdequant", "serve", path, *flags]
        inherited = {name: value for name, value in os.environ.items() if name != "QDEQUANT_API_KEY"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--port", "0"],
                cwd=ROOT,
                env=inherited | environment,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.greeting = ""
        while "http://" not in self.greeting:
            line = self.process.stdout.readline()
            assert line, self.log
            self.greeting += line
        self.url = self.greeting.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.openai.close()
        self.anthropic.close()
        self.process.kill()
        self.process.communicate()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def last_prompt(self):
        return self._path.with_suffix(".prompt").read_text(encoding="utf-8")

    @contextlib.contextmanager
    def sent(self, path, body=None, headers=None, method=None):
        """A connection whose request is sent, and whose response is still to be read."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            yield connection

    def call(self, path, body=None, headers=None, method=None):
        """The response, with its `text`, and with `json` if it is that."""
        with self.sent(path, body, headers, method) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        response.json = json.loads(response.text) if "json" in response.getheader("content-type") else None
        return response

    def events(self, path, body, headers=None):
        response = self.call(path, body | {"stream": True}, headers)
        assert response.status == 200, response.text
        lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def metric(self, name, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.call("/metrics").text) for each in family.samples
        ]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def wait_for(self, **sequences):
        """Until so many sequences are `running`, `waiting` or `admitted`."""
        wait_until(lambda: all(self.metric(f"qdequant_sequences_{kind}") == n for kind, n in sequences.items()))

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
