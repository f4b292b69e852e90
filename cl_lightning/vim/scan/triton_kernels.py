"""The kernels of CUDA.

A program takes one image and a tile of channels through time, with their states in registers as (states, channels).
There are enough images and tiles to fill a GPU, so no work goes into a parallel scan over time.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def _tile(A: tl.tensor, E: int, N: int, TILE: tl.constexpr, STATES: tl.constexpr) -> tuple:
    """Return this program's channels, the states, and their part of the transposed A."""
    e, n = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, STATES)
    return e, n, _load(A + n[:, None] * E + e[None, :], (n < N)[:, None] & (e < E)[None, :])


@triton.jit
def _row(step: int, L: int, REVERSE: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * L + (L - 1 - step if REVERSE else step)


@triton.jit
def _inputs(
    U: tl.tensor, Delta: tl.tensor, B: tl.tensor, row: tl.tensor, e: tl.tensor, n: tl.tensor, E: int, N: int
) -> tuple:
    return _load(U + row * E + e, e < E), _load(Delta + row * E + e, e < E), _load(B + row * N + n, n < N)


@triton.jit
def _advance(h: tl.tensor, a: tl.tensor, u: tl.tensor, delta: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.exp2(delta[None, :] * (a * LOG2_E)) * h + (delta * u)[None, :] * b[:, None]


@triton.jit
def scan_forward(
    U: tl.tensor, Delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, Y: tl.tensor,
    L: int, E: int, N: int, REVERSE: tl.constexpr, TILE: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    e, n, a = _tile(A, E, N, TILE, STATES)
    h, skip = tl.zeros((STATES, TILE), tl.float32), _load(D + e, e < E)
    for step in range(L):
        row = _row(step, L, REVERSE)
        u, delta, b = _inputs(U, Delta, B, row, e, n, E, N)
        h = _advance(h, a, u, delta, b)
        tl.store(Y + row * E + e, tl.sum(h * _load(C + row * N + n, n < N)[:, None], 0) + skip * u, e < E)


@triton.jit
def scan_backward(
    DY: tl.tensor, U: tl.tensor, Delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor,
    DU: tl.tensor, DDelta: tl.tensor, DA: tl.tensor, DB: tl.tensor, DC: tl.tensor, DD: tl.tensor, Scratch: tl.tensor,
    L: int, E: int, N: int, REVERSE: tl.constexpr, TILE: tl.constexpr, STATES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Note the state before each chunk. Then, last chunk first, recompute its states and run the gradient g back."""
    e, n, a = _tile(A, E, N, TILE, STATES)
    image, tile, tiles, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1), tl.cdiv(L, CHUNK)
    size: tl.constexpr = STATES * TILE
    starts = (
        Scratch + (image * tiles + tile) * (chunks + CHUNK) * size + n[:, None] * TILE + tl.arange(0, TILE)[None, :]
    )
    history = starts + chunks * size
    h = tl.zeros((STATES, TILE), tl.float32)
    for chunk in range(chunks):
        tl.store(starts + chunk * size, h)
        for step in range(chunk * CHUNK, tl.minimum(chunk * CHUNK + CHUNK, L)):
            u, delta, b = _inputs(U, Delta, B, _row(step, L, REVERSE), e, n, E, N)
            h = _advance(h, a, u, delta, b)

    g, d_a = tl.zeros((STATES, TILE), tl.float32), tl.zeros((STATES, TILE), tl.float32)
    skip, d_skip = _load(D + e, e < E), tl.zeros((TILE,), tl.float32)
    for done in range(chunks):
        first = (chunks - 1 - done) * CHUNK
        steps = tl.minimum(CHUNK, L - first)
        tl.debug_barrier()
        h = tl.load(starts + (chunks - 1 - done) * size)
        for i in range(steps):
            tl.store(history + i * size, h)
            u, delta, b = _inputs(U, Delta, B, _row(first + i, L, REVERSE), e, n, E, N)
            h = _advance(h, a, u, delta, b)
        tl.debug_barrier()
        for back in range(steps):
            row = _row(first + steps - 1 - back, L, REVERSE)
            u, delta, b = _inputs(U, Delta, B, row, e, n, E, N)
            dy, part = _load(DY + row * E + e, e < E), (row * tiles + tile) * N + n
            tl.store(DC + part, tl.sum(h * dy[None, :], 1), n < N)
            g += _load(C + row * N + n, n < N)[:, None] * dy[None, :]
            tl.store(DB + part, tl.sum(g * (delta * u)[None, :], 1), n < N)
            d_x = tl.sum(g * b[:, None], 0)
            h = tl.load(history + (steps - 1 - back) * size)
            g *= tl.exp2(delta[None, :] * (a * LOG2_E))
            d_a += g * h * delta[None, :]
            d_skip += dy * u
            tl.store(DU + row * E + e, d_x * delta + skip * dy, e < E)
            tl.store(DDelta + row * E + e, d_x * u + tl.sum(g * h * a, 0), e < E)
    tl.store(DA + (image * N + n[:, None]) * E + e[None, :], d_a, (n < N)[:, None] & (e < E)[None, :])
    tl.store(DD + image * E + e, d_skip, e < E)


@triton.jit
def decay_forward(
    Delta: tl.tensor, A: tl.tensor, Means: tl.tensor, R: int, E: int, N: int, ROWS: tl.constexpr, STATES: tl.constexpr
) -> None:
    rows, n = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, STATES)
    total = tl.zeros((ROWS, STATES), tl.float32)
    for e in range(E):
        rates = _load(A + e * N + n, n < N) * LOG2_E
        total += tl.exp2(_load(Delta + rows * E + e, rows < R)[:, None] * rates[None, :])
    tl.store(Means + rows[:, None] * N + n[None, :], total / E, (rows < R)[:, None] & (n < N)[None, :])


@triton.jit
def decay_backward(
    Grad: tl.tensor, Delta: tl.tensor, A: tl.tensor, DDelta: tl.tensor, DA: tl.tensor,
    R: int, E: int, N: int, ROWS: tl.constexpr, TILE: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    e, n, a = _tile(A, E, N, TILE, STATES)
    part, d_a = tl.program_id(0).to(tl.int64), tl.zeros((STATES, TILE), tl.float32)
    for i in range(tl.minimum(ROWS, R - tl.program_id(0) * ROWS)):
        row = part * ROWS + i
        delta = _load(Delta + row * E + e, e < E)
        d_exponent = (_load(Grad + row * N + n, n < N) / E)[:, None] * tl.exp2(delta[None, :] * (a * LOG2_E))
        d_a += d_exponent * delta[None, :]
        tl.store(DDelta + row * E + e, tl.sum(d_exponent * a, 0), e < E)
    tl.store(DA + (part * N + n[:, None]) * E + e[None, :], d_a, (n < N)[:, None] & (e < E)[None, :])
