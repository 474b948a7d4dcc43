"""Follows texts and random walks through grammars, on a small vocabulary."""

import functools

import numpy as np

from qdequant.models.text.grammars import Grammars
from qdequant.models.text.tokenizer import Tokenizer
from tests.engine.constraints import tokens_of
from tests.models.vocabularies import vocabulary

END = 1


class Speaker:
    """A vocabulary with its grammars. `padding` is how many more logits the model has than the file has tokens."""

    def __init__(self, metadata, padding=0):
        self.texts, self.tokenizer = metadata["tokenizer.ggml.tokens"], Tokenizer(metadata)
        self.grammars = Grammars(metadata, len(self.texts) + padding)

    def schema(self, schema):
        builder = self.grammars.builder()
        return builder.compile(builder.schema(schema))

    def grammar(self, text):
        builder = self.grammars.builder()
        return builder.compile(builder.grammar(text))

    def ids(self, *parts):
        """A part in a list is the token of that spelling. Any other stays text."""
        each = (
            [self.texts.index(*part)] if isinstance(part, list) else self.tokenizer.encode([part]) for part in parts
        )
        return [token for ids in each for token in ids]

    def allowed_after(self, grammar, tokens, stop=(END,)):
        """None if the reply is complete, and nothing if the tokens do not fit."""
        constraint = grammar.constraint(stop)
        mask = constraint.mask_after([])
        for token in tokens:
            if mask is None or not mask[token // 8] >> token % 8 & 1:
                return []
            mask = constraint.mask_after([token])
        return mask and tokens_of(mask)

    def fits(self, grammar, *parts):
        allowed = self.allowed_after(grammar, self.ids(*parts))
        return allowed is None or END in allowed

    def walk(self, grammar, seed, max_tokens=120):
        """The text of a model that favours JSON's punctuation, or None if it does not end."""
        random, constraint, reply = np.random.default_rng(seed), grammar.constraint({END}), []
        while len(reply) < max_tokens:
            if (mask := constraint.mask_after(reply[-1:])) is None:
                break
            allowed = tokens_of(mask)
            if (token := allowed[(random.gumbel(size=len(allowed)) + self._logits[allowed]).argmax()]) == END:
                break
            reply.append(token)
        else:
            return None
        return b"".join(self.tokenizer.spell(reply, may_be_whole=False)).decode()

    @functools.cached_property
    def _logits(self):
        favoured = {'"': 6, "}": 3, "]": 3, ",": 3, "\\": 4, "[": 1, "{": 1, "</s>": 3}
        return np.array([favoured.get(text, 0) for text in self.texts])


@functools.cache
def speaker(name="qwen2"):
    return Speaker(vocabulary(name))
