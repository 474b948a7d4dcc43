"""The weights of well-known models, and the types in which each is measured."""

import itertools
from typing import NamedTuple

from benchmarks.cases import TYPES
from qdequant.formats import find_format

TYPES_PER_SHAPE = 3


class Model(NamedTuple):
    name: str
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int

    def weights(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "q": (queries, self.width),
            "k/v": (keys, self.width),
            "o": (self.width, queries),
            "gate/up": (self.ffn, self.width),
            "down": (self.width, self.ffn),
            "head": (self.vocabulary, self.width),
        }


MODELS = (
    Model("Llama 2 7B", 4096, 32, 32, 128, 11008, 32000),
    Model("Llama 3.1 8B", 4096, 32, 8, 128, 14336, 128256),
    Model("Llama 3.1 70B", 8192, 64, 8, 128, 28672, 128256),
    Model("Llama 3.2 1B", 2048, 32, 8, 64, 8192, 128256),
    Model("Llama 3.2 3B", 3072, 24, 8, 128, 8192, 128256),
    Model("Qwen2.5 7B", 3584, 28, 4, 128, 18944, 152064),
    Model("Qwen3 4B", 2560, 32, 8, 128, 9728, 151936),
    Model("Qwen3 32B", 5120, 64, 8, 128, 25600, 151936),
    Model("Gemma 3 1B", 1152, 4, 1, 256, 6912, 262144),
    Model("Gemma 3 27B", 5376, 32, 16, 128, 21504, 262208),
    Model("Mistral Small 3 24B", 5120, 32, 8, 128, 32768, 131072),
    Model("gpt-oss-20b", 2880, 64, 8, 64, 2880, 201088),  # its ffn is one expert's
)


class Weight(NamedTuple):
    name: str
    """The first model that has the shape, and its place there."""
    type: str
    shape: tuple[int, int]


def swept_weights() -> list[Weight]:
    """Each shape once, in the next few types whose blocks divide its rows."""
    names: dict[tuple[int, int], str] = {}
    for model in MODELS:
        for place, shape in model.weights().items():
            names.setdefault(shape, f"{model.name}, {place}")
    turns = itertools.cycle(TYPES)
    weights = []
    for shape, name in names.items():
        fitting = (type for type in turns if shape[1] % find_format(type).block_values == 0)
        weights += [Weight(name, type, shape) for type in itertools.islice(fitting, TYPES_PER_SHAPE)]
    return weights
