"""C++ functions for `wgmma`. Inline PTX must list each register, which a template cannot do for a constant width."""


def shared_product(width: int) -> str:
    """sums (64 x width) = a (64 x 16) times transposed b (width x 16), plus themselves if `adds`."""
    n, operands = width // 2, '"l"(a), "l"(b), "r"(int(adds))'
    signature = f"multiply_shared(float (&sums)[{n}], unsigned long long a, unsigned long long b, bool adds)"
    return _product(signature, width, f"%{n}, %{n + 1}, adds, 1, 1, 0, 0", f"%{n + 2}", operands)


def transposed_product(width: int) -> str:
    """sums (64 x width) += a (64 x 16, in registers) times b (16 x width)."""
    n, operands = width // 2, '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
    signature = f"multiply_transposed(float (&sums)[{n}], const unsigned (&a)[4], unsigned long long b)"
    return _product(signature, width, f"{_registers(n, 4)}, %{n + 4}, adds, 1, 1, 1", "1", operands)


def _product(signature: str, width: int, factors: str, adds: str, operands: str) -> str:
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 {_registers(0, width // 2)}, {factors};"
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(width // 2))
    body = f'"{{ .reg .pred adds; setp.ne.b32 adds, {adds}, 0; {instruction} }}" : {sums} : {operands}'
    return f"__device__ __forceinline__ void {signature} {{ asm volatile({body}); }}\n"


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
