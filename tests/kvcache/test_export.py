"""`export` and `restore`, and the sample of each version of the format."""

import struct
import zlib

import numpy as np
import pytest

from qdequant import CacheFullError, FormatError, KVCache
from tests.kvcache.codes import round_trip
from tests.kvcache.model import History, Mirror, attention
from tests.kvcache.variants import CENTERED, FLOAT16, LATENT, MIXED, UNROTATED, USUAL, VARIANTS, cases
from tests.support import ON_GPU, ROOT, assert_same_bits, relative_error, to_device, to_host

SAMPLES = ROOT / "tests" / "released"
SAMPLE_SETTINGS = {
    "num_layers": 4,
    "num_kv_heads": [2, 1, 1, 1],
    "head_dim": [64, 72, 80, 16],
    "v_dim": [64, 64, 80, 16],
    "k_bits": [4, 4, 8, 16],
    "v_bits": [4, 4, 3, 16],
    "window": [20, None, None, None],
    "latent": [False, True, False, False],
    "recent": 12,
}
EIGHT_BITS = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 32, "capacity": 512}


def small_export():
    mirror = Mirror(**USUAL, num_kv_heads=1, recent=2)
    return mirror, mirror.cache.export(mirror.new(11))


def version_of(data):
    return struct.unpack_from("<I", data, 4)[0]


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("other", [{"page_size": 512}, {"paged": False, "capacity": 1024, "max_sequences": 3}], ids=str)
@pytest.mark.parametrize("options", cases(VARIANTS if ON_GPU else [USUAL, MIXED, CENTERED, LATENT, FLOAT16]))
def test_a_restored_sequence_goes_on_bit_for_bit(options, other):
    layers = {"num_layers": 2, "num_kv_heads": 1, "window": [70, None], "recent": 40, **options}
    first, second = (
        Mirror(**layers, page_size=64, max_sequences=2),
        Mirror(**{"max_sequences": 2, **layers, **other}, seed=1),
    )
    seq = first.new(200)
    first.step({seq: 30})
    first.truncate(seq, 210)
    second.new(70)
    twin = second.restore(first.cache.export(seq), first.histories[seq])
    second.check_read(twin)
    first.step({seq: 3})
    second.step({twin: 3}, first.rows)
    q = first.queries(2)
    for layer in range(2):
        assert_same_bits(second.attend(q, layer), first.attend(q, layer))
    assert second.cache.export(twin) == first.cache.export(seq)


@pytest.mark.parametrize("length", [0, 3, 8])
def test_a_sequence_within_its_sink_tokens(length):
    mirror = Mirror(**USUAL)
    seq = mirror.new(length)
    twin = mirror.restore(bytearray(mirror.cache.export(seq)), mirror.histories[seq])
    mirror.step({twin: 9})
    mirror.check_read(twin)


def test_nothing_stale_is_exported():
    def export(stale):
        mirror = Mirror(**USUAL, recent=10)
        rows = mirror.random.standard_normal((20, *mirror.row_shape), np.float32)
        mirror.free(mirror.new(stale))
        mirror.step({(seq := mirror.new()): 20}, rows)
        return mirror.cache.export(seq)

    assert export(stale=0) == export(stale=100)


def test_records_hold_ggmls_codes_in_the_documented_order():
    mirror = Mirror(**UNROTATED[0], recent=0)
    data = mirror.cache.export(mirror.new(21))
    values = np.frombuffer(data[-4 - 21 * 2 * 18 : -4], np.uint8).reshape(21, 2, 18)
    codes = np.stack([values[..., :16] & 15, values[..., :16] >> 4], -1).reshape(21, 2, 32)
    found = values[..., 16:].view(np.float16) * (codes - np.float32(8))
    np.testing.assert_array_equal(found, round_trip(mirror.rows[:, 0, 1], 4))


def test_every_truncation_and_every_flipped_byte_is_refused():
    mirror, data = small_export()
    free_pages = mirror.cache.free_pages
    cuts = [data[:size] for size in range(len(data))]
    flips = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data))]
    for damaged in [*cuts, *flips, data + b"\0"]:
        with pytest.raises(FormatError):
            mirror.cache.restore(damaged)
    assert mirror.cache.free_pages == free_pages
    mirror.check_attend(mirror.queries(1))


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [
        (4, 0, "versions 1 to 2, found version 0"),
        (4, 3, "versions 1 to 2, found version 3"),
        (8, 10, "10 positions has .* bytes of records"),
        (8, 2**32 - 1, "no sequence has length 4294967295"),
        (12, 0, "recent_start 0"),
        (16, 1, "floor 1"),
        (20, 7, "not a JSON object"),
    ],
)
def test_nonsense_with_a_right_checksum_is_refused(at, value, message):
    mirror, data = small_export()
    struct.pack_into("<I", body := bytearray(data[:-4]), at, value)
    with pytest.raises(FormatError, match=message):
        mirror.cache.restore(sealed(body))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 2}, "num_layers must be 2, as in this cache, found 1"),
        ({"v_bits": 5}, "v_bits of layer 0 must be 5, as in this cache, found 4"),
        *[({name: value}, name) for name, value in {"recent": 3, "window": 9, "head_dim": 56, "latent": True}.items()],
        *[({name: False}, name) for name in ("rotate", "center")],
    ],
)
def test_other_settings_are_refused(change, message):
    cache = KVCache(**{"num_layers": 1, "num_kv_heads": 1, "recent": 2, "capacity": 256, **USUAL, **change})
    with pytest.raises(FormatError, match=message):
        cache.restore(small_export()[1])


@pytest.mark.parametrize(("paged", "message"), [(True, "needs 3 pages, and 2 are free"), (False, "holds 96 positions")])
def test_too_little_room_changes_nothing(paged, message):
    source, target = Mirror(**USUAL), Mirror(**USUAL, capacity=192, page_size=64, max_sequences=2, paged=paged)
    target.new(5)
    with pytest.raises(CacheFullError, match=message):
        target.cache.restore(source.cache.export(source.new(130)))
    target.check_attend(target.queries(1))
    target.new(90)


def assert_reads_as_recorded(cache, seq, name, version):
    with np.load(SAMPLES / f"{name}.npz") as recorded:
        for layer in range(cache.num_layers):
            for side, found in zip("kv", cache.read(seq, layer, np.float16), strict=True):
                assert_same_bits(to_host(found), recorded[f"{side}{layer}"])
    assert version_of(cache.export(seq)) == version


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_version_opens(version):
    cache, name = KVCache(**SAMPLE_SETTINGS, capacity=512), f"sequence-v{version}"
    seq = cache.restore((SAMPLES / f"{name}.qdkv").read_bytes())
    assert (cache.length(seq), cache.recent_start(seq)) == (100, 88)
    assert_reads_as_recorded(cache, seq, name, version)
    assert_reads_as_recorded(cache, cache.fork(seq), name, version)
    assert_reads_as_recorded(cache, cache.restore(cache.export(seq)), name, version)


@pytest.mark.parametrize("length", [0, 5, 8, 90])
def test_the_default_cache_of_version_1_opens(length):
    """At 90 positions, the first window has lost 3 of the sink tokens and the second all of them."""
    cache = KVCache(3, 2, 32, capacity=256, window=[23, 4, None])
    with np.load(SAMPLES / "sequences-8-bit-v1.npz") as recorded:
        seq = cache.restore(recorded[f"data{length}"].tobytes())
        for layer in range(3):
            found = np.stack([to_host(side) for side in cache.read(seq, layer, np.float16)])
            assert_same_bits(found, recorded[f"rows{length}_{layer}"])


@pytest.mark.parametrize(("rows", "gpu"), [(1, "geforce"), (20, "geforce"), (20, "hopper")], indirect=["gpu"])
def test_a_sequence_of_version_1_goes_on(rows, gpu):
    """Its scales' lowest bits are no marks, and those of its new rows must not be either."""
    cache, rng = KVCache(**SAMPLE_SETTINGS, capacity=256), np.random.default_rng(0)
    seq = cache.restore((SAMPLES / "sequence-v1.qdkv").read_bytes())
    before = [to_host(side) for side in cache.read(seq, 0)]
    cache.plan({seq: rows})
    q, k, v = rng.standard_normal((3, rows, 2, 64), np.float32)
    k, v = k - before[0].mean(0), v - before[1].mean(0)
    cache.append(0, to_device(k), to_device(v))
    seen = [to_host(side) for side in cache.read(seq, 0)]
    assert relative_error([side[-rows:] for side in seen], [k, v]) < 0.2
    assert relative_error(to_host(cache.attend(0, to_device(q))), attention(q, *seen, sliding_window=20)) < 3e-3


@pytest.mark.parametrize(("length", "rollback"), [(0, None), (90, "truncate"), (90, "fork")])
def test_a_sequence_of_version_1_that_starts_anew_gets_marks(length, rollback):
    """Without them, the centre of its new first rows would harm the later ones."""
    mirror = Mirror(3, 2, 32, capacity=512, window=[23, 4, None])
    cache = mirror.cache
    with np.load(SAMPLES / "sequences-8-bit-v1.npz") as recorded:
        seq = cache.restore(recorded[f"data{length}"].tobytes())
    if rollback == "truncate":
        cache.truncate(seq, 0)
    elif rollback == "fork":
        seq = cache.fork(seq, 0)
    mirror.histories[seq] = History(np.empty((0, *mirror.row_shape), np.float32))
    rows = mirror.random.standard_normal((30, *mirror.row_shape), np.float32)
    rows[:8] = 30 * rows[0]
    mirror.step({seq: 30}, rows)
    assert relative_error(to_host(cache.read(seq, 2)[0])[-20:], rows[-20:, 2, 0]) < 0.007
    assert version_of(cache.export(seq)) == 2


def uncentered_export(rows, version):
    """Of one layer at 8 bits. With no centre, the versions differ only in their number."""
    mirror = Mirror(**EIGHT_BITS, center=False)
    mirror.step({(seq := mirror.new()): len(rows)}, rows)
    struct.pack_into("<I", body := bytearray(mirror.cache.export(seq)[:-4]), 4, version)
    return sealed(body)


def gaussian_rows(length):
    return np.random.default_rng(0).standard_normal((length, 1, 2, 1, 32), np.float32)


@pytest.mark.parametrize(("length", "version"), [(8, 2), (9, 1)])
def test_version_1_lasts_as_long_as_one_of_its_scales(length, version):
    cache = KVCache(**EIGHT_BITS)
    seq = cache.restore(uncentered_export(gaussian_rows(12), version=1))
    cache.truncate(seq, length)
    assert version_of(cache.export(seq)) == version


@pytest.mark.parametrize(("version", "center"), [(1, True), (2, None)])
def test_only_version_1_and_the_default_excuse_other_centres(version, center):
    with pytest.raises(FormatError, match="center of layer 0"):
        KVCache(**EIGHT_BITS, center=center).restore(uncentered_export(gaussian_rows(12), version))


def test_a_sink_token_of_version_1_beyond_float16_becomes_nan():
    """An infinite key would give a score that passes for a masked one."""
    rows, cache = gaussian_rows(12), KVCache(**EIGHT_BITS)
    rows[[3, 10], :, 0, :, 5] = 1e5
    keys = to_host(cache.read(cache.restore(uncentered_export(rows, version=1)), 0)[0])
    expected = round_trip(rows[:, 0, 0], 8)
    expected[3, :, 5] = np.nan
    np.testing.assert_allclose(keys, expected, rtol=2**-11)
