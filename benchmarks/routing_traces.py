"""Records which experts a trained sparse model picks, on the CPU, for `benchmarks.expert_policies`.

The model is IBM's Granite 3.1 1B-A400M (Apache-2.0). It reads a passage of each text, and holds as many chats, in
which it writes the replies.
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, _REPLY_TOKENS = 640, 220
_QUESTIONS = (
    "Why did the Western Roman Empire fall?",
    "Write a Python function that merges overlapping intervals, with tests.",
    "How do I bake sourdough bread?",
    "A train covers 210 km in 2.5 hours, then 90 km in 45 minutes. Find its mean speed, step by step.",
    "Tell a story about a lighthouse keeper who finds a letter.",
    "Erkläre mir, wie eine Wärmepumpe funktioniert.",
    "Write SQL for each customer's three largest orders, and explain it.",
    "How do vaccines train the immune system?",
    "Draft an email that asks my landlord to mend the heating.",
    "Propose un voyage de trois jours à Lisbonne.",
    "Implement a ring buffer in C.",
    "What happens to bond prices when interest rates rise, and why?",
)


def passage(tokenizer: Any, path: Path) -> list[int]:
    """From the middle of the text."""
    ids: list[int] = tokenizer.encode(path.read_text(encoding="utf-8"))
    if len(ids) < TOKENS:
        raise ValueError(f"expected at least {TOKENS} tokens in {path}, found {len(ids)}")
    return ids[(len(ids) - TOKENS) // 2 :][:TOKENS]


def chat(model: Any, tokenizer: Any, questions: Iterator[str]) -> list[int]:
    """Each turn changes the topic."""
    messages = [{"role": "system", "content": "You are a helpful assistant."}]  # the default one has the date
    while len(ids := tokenizer.apply_chat_template(messages)["input_ids"]) < TOKENS:
        messages.append({"role": "user", "content": next(questions)})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=_REPLY_TOKENS, do_sample=True, temperature=0.7)
        reply = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    return list(ids[:TOKENS])


def route(model: Any, ids: list[int]) -> dict[str, NDArray[np.uint8]]:
    """Every expert, the best first, for each token and layer.

    A guess is a router's ranking on the router input of the layer before. The first layer's mean nothing.
    """
    routers = [layer.block_sparse_moe.router for layer in model.model.layers]
    inputs: list[Any] = []
    hooks = [router.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])) for router in routers]
    model.model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()

    def ranking(lag: int) -> NDArray[np.uint8]:
        logits = [router(inputs[layer - lag])[0] for layer, router in enumerate(routers)]
        return np.asarray(torch.stack(logits, dim=1).argsort(descending=True), np.uint8)

    return {"rankings": ranking(lag=0), "guesses": ranking(lag=1)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.routing_traces", description=__doc__)
    parser.add_argument("out", type=Path, help="an .npz file")
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="files of prose and code")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    passages = [passage(tokenizer, path) for path in args.texts]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    questions = itertools.cycle(_QUESTIONS)
    sequences = [ids for text in passages for ids in (text, chat(model, tokenizer, questions))]
    model.float()  # in 16 bits, the routers' logits often tie
    routes = [route(model, ids) for ids in sequences]
    arrays: dict[str, Any] = {name: np.stack([found[name] for found in routes]) for name in routes[0]}
    np.savez_compressed(args.out, model=MODEL, texts=[path.name for path in args.texts], tokens=sequences, **arrays)


if __name__ == "__main__":
    main()
