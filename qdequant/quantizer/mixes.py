"""The mixes of llama-quantize, whose recorded choices the tests hold them to."""

from collections.abc import Iterator

from gguf import LlamaFileType

from qdequant.formats import find_format
from qdequant.quantizer import rules as when
from qdequant.quantizer.roles import Role
from qdequant.quantizer.rules import Mix, Rule, unless

OUTPUT, EMBEDDING, VALUES, KEYS, QUERIES, ATTENTION_OUTPUT, UP, GATE, DOWN, OTHER = Role

MIXES: dict[str, Mix] = {}


def _add(name: str, base: str, *rules: Rule, file_type: str | None = None) -> None:
    label = "ALL_F32" if name == "F32" else f"MOSTLY_{file_type or name}"
    MIXES[name] = Mix(name, LlamaFileType[label].value, find_format(base), rules)


def _sensitive(base: str, output: str) -> Iterator[Rule]:
    """The rules for the output matrix, and for the small matrices that some architectures keep in 8 bits."""
    yield Rule(OTHER, "Q8_0", when.in_architecture("glm5-next"), when.named(r"attn_q_[ab]|nextn\.eh_proj"))
    yield Rule(OTHER, "Q8_0", when.in_architecture("muse-spark"), when.named(r"ffn_latent|attn_gate\.weight"))
    yield Rule(OUTPUT, "Q8_0", when.falcon)
    yield Rule(OUTPUT, "Q8_0", when.ragged(find_format(base)))
    yield Rule(OUTPUT, output)


def _usual(name: str, base: str, *own: Rule, output: str = "Q6_K") -> None:
    """Adds a mix, with its `own` rules and those that most share. A 70B's values are never left at Q3_K or Q4_K."""
    rules = [
        *_sensitive(base, output),
        Rule(VALUES, "Q8_0", when.eight_experts),
        Rule(KEYS, "Q8_0", when.eight_experts),
    ]
    for rule in (*own, Rule(VALUES, base)):
        if rule.role is VALUES and rule.format.name in ("Q3_K", "Q4_K"):
            rules.append(Rule(VALUES, "Q5_K", when.is_70b, rule.holds))
        rules.append(rule)
    _add(name, base, *rules)


def _two_bits(name: str, base: str, finer: str, *own: Rule) -> None:
    _add(
        name,
        base,
        *_sensitive(base, "Q5_K"),
        Rule(EMBEDDING, finer),
        Rule(VALUES, "Q4_K", when.grouped),
        Rule(VALUES, "Q4_K", when.several_experts),
        Rule(VALUES, finer),
        Rule(KEYS, "Q4_K", when.eight_experts),
        Rule(DOWN, finer, when.first_eighth_by_count),
        Rule(ATTENTION_OUTPUT, "Q5_K", when.eight_experts),
        *own,
    )


_MIXTRAL = Rule(ATTENTION_OUTPUT, "Q5_K", when.eight_experts, unless(when.falcon))
_GROUPED = Rule(VALUES, "Q4_K", when.grouped)

for _name in ("F32", "F16", "BF16"):
    _add(_name, _name)

# llama-quantize takes these three for the mixes that end in _M, and has no name for the last.
for _name in ("Q3_K", "Q4_K", "Q5_K"):
    _add(_name, _name, file_type=f"{_name}_S")
_add("MXFP4", "MXFP4", file_type="MXFP4_MOE")

_add("MXFP4_MOE", "Q8_0", Rule(OUTPUT, "Q8_0"), Rule(None, "MXFP4", when.named(r"_(ch)?exps\.")))

_usual("Q8_0", "Q8_0", output="Q8_0")
_usual("Q5_1", "Q5_1")
_usual("Q5_0", "Q5_0", Rule(DOWN, "Q5_1", when.calibrated, when.first_eighth))
_usual("Q4_1", "Q4_1")
_usual("Q4_0", "Q4_0", Rule(DOWN, "Q4_1", when.calibrated, when.first_eighth))
for _name in ("TQ2_0", "TQ1_0"):
    _usual(_name, _name, Rule(EMBEDDING, "Q4_K"))

_usual("Q6_K", "Q6_K")
_usual("Q5_K_M", "Q5_K", Rule(VALUES, "Q6_K", when.more_bits), Rule(DOWN, "Q6_K", when.more_bits))
_usual("Q5_K_S", "Q5_K")
_usual(
    "Q4_K_M",
    "Q4_K",
    _MIXTRAL,
    Rule(VALUES, "Q6_K", when.more_bits),
    Rule(DOWN, "Q6_K", when.falcon, when.first_sixteenth),
    Rule(DOWN, "Q5_K", when.falcon, when.more_bits),
    Rule(DOWN, "Q6_K", when.more_bits),
)
_usual(
    "Q4_K_S",
    "Q4_K",
    _MIXTRAL,
    Rule(VALUES, "Q5_K", when.first(4)),
    Rule(DOWN, "Q5_K", when.first_eighth, unless(when.falcon)),
)
_usual(
    "Q3_K_L",
    "Q3_K",
    Rule(VALUES, "Q5_K"),
    Rule(DOWN, "Q4_K", when.falcon),
    Rule(DOWN, "Q5_K"),
    Rule(ATTENTION_OUTPUT, "Q4_K", when.falcon),
    Rule(ATTENTION_OUTPUT, "Q5_K", unless(when.eight_experts)),
)
_usual(
    "Q3_K_M",
    "Q3_K",
    _MIXTRAL,
    Rule(VALUES, "Q5_K", when.first(2)),
    Rule(VALUES, "Q4_K"),
    Rule(DOWN, "Q5_K", when.first_sixteenth),
    Rule(DOWN, "Q3_K", when.falcon, unless(when.more_bits)),
    Rule(DOWN, "Q4_K"),
    Rule(ATTENTION_OUTPUT, "Q4_K", unless(when.falcon)),
)
_usual("Q3_K_S", "Q3_K", _MIXTRAL)
_usual(
    "Q2_K",
    "Q2_K",
    _MIXTRAL,
    _GROUPED,
    Rule(VALUES, "Q3_K"),
    Rule(DOWN, "Q3_K"),
    Rule(ATTENTION_OUTPUT, "Q3_K", unless(when.falcon)),
)
_usual("Q2_K_S", "Q2_K", _GROUPED, Rule(DOWN, "Q4_K", when.first_eighth))

for _name in ("IQ4_NL", "IQ4_XS"):
    _usual(
        _name,
        _name,
        _MIXTRAL,
        Rule(VALUES, "Q5_K", when.grouped),
        Rule(DOWN, "Q5_K", when.first_eighth, unless(when.calibrated)),
    )
_usual(
    "IQ3_M",
    "IQ3_S",
    _MIXTRAL,
    Rule(VALUES, "Q4_K"),
    Rule(DOWN, "Q4_K", when.first_eighth),
    Rule(DOWN, "Q4_K", when.eight_experts, when.more_bits),
    Rule(ATTENTION_OUTPUT, "Q4_K", unless(when.falcon)),
)
_usual("IQ3_S", "IQ3_S", _MIXTRAL, _GROUPED)
_usual(
    "IQ3_XS",
    "IQ3_S",
    _MIXTRAL,
    _GROUPED,
    *(Rule(role, "IQ3_XXS") for role in (KEYS, QUERIES)),
    *(Rule(role, "IQ3_XXS", when.inner) for role in (GATE, UP)),
)
_usual(
    "IQ3_XXS",
    "IQ3_XXS",
    _MIXTRAL,
    _GROUPED,
    Rule(EMBEDDING, "IQ3_S"),
    Rule(VALUES, "IQ3_S", unless(when.calibrated)),
    *(Rule(role, "IQ2_S") for role in (KEYS, QUERIES)),
    Rule(DOWN, "Q4_K", when.first_eighth, unless(when.calibrated)),
    Rule(DOWN, "Q3_K", unless(when.calibrated)),
    Rule(ATTENTION_OUTPUT, "IQ3_S", unless(when.falcon)),
    output="Q5_K",
)
_two_bits("IQ2_M", "IQ2_S", "IQ3_S", Rule(ATTENTION_OUTPUT, "IQ3_S"))
_two_bits("IQ2_S", "IQ2_XS", "IQ3_S", Rule(ATTENTION_OUTPUT, "IQ3_S"))
_two_bits("IQ2_XS", "IQ2_XS", "Q2_K")
_two_bits("IQ2_XXS", "IQ2_XXS", "Q2_K")
