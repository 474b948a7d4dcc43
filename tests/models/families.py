"""Each family's markers and real templates, and tools and replies for the tests of chats."""

import functools
import json

from gguf import TokenType

from qdequant.models.text import Text
from qdequant.models.text.reply_parser import ReplyFormat, ReplyParser
from qdequant.models.text.syntax import CALL_SYNTAXES, REASONING_SYNTAXES, TIGHT_THINK_TAGS
from qdequant.models.text.tools import read_tools
from tests.models.vocabularies import LLAMA_CPP_MODELS, byte_level, with_tokens

_CHANNELS, _THOUGHT, _BRACKETS, _TAGS = REASONING_SYNTAXES
REASONING = {"json": _TAGS, "xml": _TAGS, "llama": None, "mistral": _BRACKETS, "gpt-oss": _CHANNELS, "gemma": _THOUGHT}
REASONING |= {"glm": TIGHT_THINK_TAGS, "kimi": TIGHT_THINK_TAGS, "r1": _TAGS, "v3.1": TIGHT_THINK_TAGS}
SYNTAXES = dict(zip(REASONING, CALL_SYNTAXES, strict=True))


def wide(text):
    """A text with DeepSeek's spelling of its markers."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "▁")


_DEEPSEEK = wide(
    "<|User|> <|Assistant|> <|tool~calls~begin|> <|tool~calls~end|> <|tool~call~begin|> <|tool~call~end|> <|tool~sep|>"
    " <|end~of~sentence|>"
).split()
_CHATML = ["<|im_start|>", "<|im_end|>"]
_CONTROLS = {
    "json": _CHATML,
    "xml": _CHATML,
    "llama": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"],
    "mistral": ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_RESULTS]", "[THINK]", "[/THINK]"],
    "gpt-oss": ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"],
    "gemma": ["<|turn>", "<turn|>", "<|think|>"],
    "glm": ["[gMASK]", "<|assistant|>", "<|observation|>"],
    "kimi": [
        *("<|im_middle|>", "<|im_end|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ],
    "r1": _DEEPSEEK,
    "v3.1": _DEEPSEEK,
}
_QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_USER_DEFINED = {
    "json": _QWEN_TAGS,
    "xml": _QWEN_TAGS,
    "gemma": ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'],
    "glm": [*_QWEN_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
}

REAL_TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "json",
    "Qwen-Qwen3-0.6B": "json",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "json",
    "Qwen3-Coder": "xml",
    "Qwen3.5-4B": "xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    "meta-llama-Llama-3.2-3B-Instruct": "llama",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "unsloth-mistral-Devstral-Small-2507": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "openai-gpt-oss-120b": "gpt-oss",
    "google-gemma-4-31B-it": "gemma",
    "GLM-4.7-Flash": "glm",
    "Kimi-K2-Instruct": "kimi",
    "Kimi-K2-Thinking": "kimi",
    "moonshotai-Kimi-K2": "kimi",
    "llama-cpp-deepseek-r1": "r1",
    "deepseek-ai-DeepSeek-V3.1": "v3.1",
}


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def typed(kind, **more):
    return {"type": kind, "description": "Some value.", **more}


TOOLS = [
    tool("tide", {"port": typed("string"), "days": typed("integer"), "high": typed("boolean")}, ["port"]),
    tool("tide_table", {"ports": typed("array", items={"type": "string"}), "scale": typed("number")}),
]


@functools.cache
def family_vocabulary(family):
    metadata = byte_level("qwen2", ["<s>", "</s>", *_CONTROLS[family]])
    return with_tokens(metadata, _USER_DEFINED[family], TokenType.USER_DEFINED) if family in _USER_DEFINED else metadata


def real_source(name):
    return (LLAMA_CPP_MODELS / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def real_text(name):
    return Text(family_vocabulary(REAL_TEMPLATES.get(name, "json")), real_source(name))


def format_of(family, tools=TOOLS, **fields):
    return ReplyFormat(REASONING[family], SYNTAXES[family] if tools else None, read_tools(tools), **fields)


def parse(reply_format, pieces):
    """The reasoning, the answer and the calls of a reply that comes in these pieces."""
    parser = ReplyParser(reply_format)
    parts = [*map(parser.add, pieces), parser.add("", is_last=True)]
    calls = [call for part in parts for call in part.tool_calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


def named_arguments(calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]
