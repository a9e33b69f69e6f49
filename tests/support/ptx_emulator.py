"""Runs the PTX of a register-only kernel in NumPy.

The warps run in one of several `ORDERS`, so a result that depends on a race can differ between
them. Each access takes effect at once: a GPU's weaker ordering of memory is not modelled.

`PtxError` is raised for an unknown instruction (even one never reached), an access that is out of
bounds or misaligned, a store to a read-only array, a warp-wide instruction in a divergent warp, a
register that was never written, unmatched barriers, and an endless loop.
"""

import operator
import re
from collections import Counter

import numpy as np
from ml_dtypes import bfloat16

WARP = 32
SECTOR = 32  # The bytes in which a GPU's caches move memory.
# All warps in step; the last third of them first, to its end; and thirds that are drawn at random,
# and take random turns between accesses. Threads that meet in one instruction follow that order.
ORDERS = "together", "backward", "shuffled"
_TEAMS = 3
_MAX_STEPS = 200_000
_SPACING = 1 << 44  # Parameter i is at (i + 1) * _SPACING, out of reach of its neighbours.
_WHOLE_WARP = ("-1", "0xffffffff")


class PtxError(Exception):
    """The kernel is wrong, or it does something that the emulator does not model."""


def _multiply_high(bits, a, b):
    product = a.astype(object) * b.astype(object) >> bits
    return (product % 2**64).astype(np.uint64)


# Lane-wise operations, given the type's width and the sources read as that type. Their division is
# absent on purpose: it is slow on a GPU, and a kernel that contains one should fail its tests.
_ALU = {
    "mov": lambda bits, a: a,
    "cvta.to.global": lambda bits, a: a,
    "neg": lambda bits, a: -a,
    "not": lambda bits, a: ~a,
    "clz": lambda bits, a: bits - np.frexp(a.astype(np.float64))[1],
    "add": lambda bits, a, b: a + b,
    "sub": lambda bits, a, b: a - b,
    "and": lambda bits, a, b: a & b,
    "or": lambda bits, a, b: a | b,
    "xor": lambda bits, a, b: a ^ b,
    "min": lambda bits, a, b: np.minimum(a, b),
    "max": lambda bits, a, b: np.maximum(a, b),
    "mul.lo": lambda bits, a, b: a * b,
    "mul.hi": _multiply_high,
    "mad.lo": lambda bits, a, b, c: a * b + c,
    "abs": lambda bits, a: np.abs(a),
    "selp": lambda bits, a, b, p: np.where(p != 0, a, b),
}
# In float64 and then rounded, which differs from `fma` only in the rare case of a double rounding.
_FLOAT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "max": np.fmax,
    "max.NaN": np.maximum,
}
_ATOMIC = {
    "max": max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}
_INT = r"[bsu](?:8|16|32|64)"
_KNOWN = re.compile(
    rf"(?:{'|'.join(re.escape(name) for name in _ALU if name != 'clz')}|shl|shr)\.(?:{_INT}|pred)"
    rf"|(?:mul|mad)\.wide\.[su](?:16|32)|clz\.b32|bfe\.[su]32|cvt\.{_INT}\.{_INT}"
    rf"|setp\.(?:eq|ne|lt|le|gt|ge)(?:\.and|\.or|\.xor)?\.(?:{_INT}|f32)"
    rf"|(?:{'|'.join(_FLOAT)})(?:\.rn|\.full)?\.f32|(?:selp|mov)\.f32|prmt\.b32"
    rf"|atom\.global\.(?:{'|'.join(_ATOMIC)})\.[bu]32"
    r"|cvt\.rn\.f32\.[su](?:8|16|32)|cvt\.rn\.bf16\.f32|cvt\.f32\.bf16|ld\.param(?:::entry)?\.[bu]64"
    r"|(?:ld\.global(?:\.nc)?|st\.global)(?:\.v2|\.v4)?\.[bu](?:8|16|32)"
    r"|shfl\.sync\.(?:idx|bfly)\.b32|vote\.sync\.ballot\.b32|elect\.sync"
    r"|bra(?:\.uni)?|ret|bar\.sync|fence\.mbarrier_init\.release\.cluster"
)


def run(kernel, buffers, blocks=None, order="together"):
    """Runs an `h100.Kernel` on its (*operands, *results), which change in place.

    `blocks` picks some of the grid. Returns a `Counter` of how many sectors of each buffer were
    touched, by the buffer's place, where a sector counts once for each warp that touches it.
    """
    if kernel.grid[1:] != (1, 1) or kernel.block[1:] != (1, 1) or kernel.block[0] % WARP:
        raise PtxError("the grid must be one-dimensional, in whole warps")
    names = re.findall(r"\.param \.u64 [^,)]*?(\w+)\s*[,)]", kernel.ptx)
    params = [buffers[i] for i in kernel.params]
    if len(names) != len(params) or not all(param.flags.c_contiguous for param in params):
        raise PtxError(f"the kernel takes {len(names)} C-contiguous buffers")
    blocks = range(kernel.grid[0]) if blocks is None else blocks
    threads = _Threads(dict(zip(names, params, strict=True)), blocks, kernel.block[0], order)
    threads.run(*_parse(kernel.ptx))
    return Counter(kernel.params[sector * SECTOR // _SPACING - 1] for _, sector in threads.sectors)


def _parse(ptx):
    """The instructions as (guard, opcode, operands), and the labels' positions."""
    code = re.sub(r"//.*|\.loc\s.*", "", ptx)
    bodies = re.findall(r"\.entry[^{]*\{(.*?)\$L__func_end\d+:", code, re.DOTALL)
    if len(bodies) != 1:
        raise PtxError(f"expected one kernel as LLVM prints it, found {len(bodies)}")
    program, labels = [], {}
    for statement in re.sub(r"[{}]", " ", bodies[0]).split(";"):
        tokens = statement.replace(",", " ").replace("|", " ").split()
        while tokens and tokens[0].endswith(":"):
            labels[tokens.pop(0)[:-1]] = len(program)
        if not tokens or tokens[0] in (".reg", ".pragma"):
            continue
        guard = tokens.pop(0)[1:] if tokens[0].startswith("@") else "1"
        if not _KNOWN.fullmatch(tokens[0]):
            raise PtxError(f"unknown instruction: {' '.join(tokens)}")
        program.append((guard, tokens[0], tokens[1:]))
    return program, labels


def _writable(memory):
    if not memory.flags.writeable:
        raise PtxError("the buffer is read-only")
    return memory


def _bits(kind):
    return 1 if kind == "pred" else int(kind[1:])


def _as_type(raw, kind):
    """The low bits of uint64 `raw` as the PTX type `kind`; integers are extended to 64 bits."""
    if kind == "f32":
        return raw.astype(np.uint32).view(np.float32)
    spare = 64 - _bits(kind)
    return (raw << spare).view(np.int64 if kind[0] == "s" else np.uint64) >> spare


class _Threads:
    def __init__(self, params, blocks, block_size, order):
        self.memory = [param.reshape(-1).view(np.uint8) for param in params.values()]
        self.block_size = block_size
        self.count = len(blocks) * block_size
        self.index = np.arange(self.count)
        self.active = np.ones(self.count, bool)
        self.rng = np.random.default_rng(0) if order == "shuffled" else None
        warps, self.precedence = self.count // WARP, self.index
        teams = np.zeros(warps, int)
        if order == "backward":
            teams, self.precedence = np.arange(warps)[::-1] * _TEAMS // warps, -self.index
        elif order == "shuffled":
            teams = self.rng.permutation(warps) % _TEAMS
            self.precedence = self.rng.permutation(self.count)
        self.teams = [np.repeat(teams == team, WARP) for team in np.unique(teams)]
        self.barriers = np.zeros(self.count, int)
        self.registers = {}
        self.written = {}
        self.sectors = set()  # (warp, sector)
        self.set("%tid.x", self.index % block_size, "u32")
        self.set("%ctaid.x", np.repeat(blocks, block_size), "u32")
        for i, name in enumerate(params):
            self.set(name, np.full(self.count, (i + 1) * _SPACING), "u64")

    def run(self, program, labels):
        finished = len(program) + 1
        positions = np.zeros(self.count, int)
        for _ in range(_MAX_STEPS):
            while self.teams and (position := positions[self.teams[0]].min()) == finished:
                self.teams.pop(0)
            if not self.teams:
                if np.ptp(self.barriers.reshape(-1, self.block_size), axis=1).any():
                    raise PtxError("the warps of a block reach different numbers of barriers")
                return
            guard, opcode, operands = program[position]
            self.active = self.teams[0] & (positions == position)
            if self.rng and ".global." in opcode:
                self.teams = [self.teams[i] for i in self.rng.permutation(len(self.teams))]
            positions[self.active] += 1
            try:
                self.active &= self.get(guard, "pred") != 0
                if ".sync" in opcode and (self.active.reshape(-1, WARP).sum(axis=1) % WARP).any():
                    raise PtxError("the warp diverges")
                if opcode == "ret":
                    positions[self.active] = finished
                elif opcode.startswith("bra"):
                    positions[self.active] = labels[operands[0]]
                else:
                    self.execute(opcode, operands)
            except PtxError as error:
                raise PtxError(f"{opcode} {', '.join(operands)}: {error}") from None
        raise PtxError(f"no `ret` after {_MAX_STEPS} instructions")

    def get(self, operand, kind):
        if operand.startswith("!"):
            return 1 - self.get(operand[1:], "pred")
        if re.match(r"-?\d", operand):
            operand = operand.replace("0f", "0x", operand.startswith("0f")).removesuffix("U")
            return _as_type(np.full(self.count, int(operand, 0) % 2**64, np.uint64), kind)
        if operand not in self.registers or not self.written[operand][self.active].all():
            raise PtxError(f"{operand} is unknown or was never written")
        return _as_type(self.registers[operand], kind)

    def set(self, register, value, kind):
        if kind == "f32":
            value, kind = value.view(np.uint32), "u32"
        raw = _as_type(value.astype(np.uint64), kind).view(np.uint64)
        self.registers[register] = np.where(self.active, raw, self.registers.get(register, 0))
        self.written[register] = self.active | self.written.get(register, False)

    def execute(self, opcode, operands):
        *name, kind = opcode.split(".")
        match name, operands:
            case ["fence", *_], []:
                pass
            case ["bar"], _:
                self.barriers += self.active
            case ["elect"], [leader, elected, mask] if mask in _WHOLE_WARP:
                self.set(leader, np.zeros(self.count), "u32")
                self.set(elected, self.index % WARP == 0, "pred")
            case ["shfl", _, "bfly"], [d, a, distance, "31", mask] if mask in _WHOLE_WARP:
                self.set(d, self.get(a, kind)[self.index ^ int(distance)], kind)
            case ["shfl", _, "idx"], [d, a, lane, "31", mask] if mask in _WHOLE_WARP:
                source = self.index // WARP * WARP + self.get(lane, "s32") % WARP
                self.set(d, self.get(a, kind)[source], kind)
            case ["vote", *_], [d, p, mask] if mask in _WHOLE_WARP:
                votes = self.get(p, "pred").astype(int) << self.index % WARP
                self.set(d, np.repeat(votes.reshape(-1, WARP).sum(axis=1), WARP), kind)
            case ["ld", "param" | "param::entry"], [d, address]:
                self.set(d, self.get(address.strip("[]"), kind), kind)
            case ["ld", "global", *_], [*ds, address]:
                values = np.zeros((self.count, len(ds)), f"uint{_bits(kind)}")
                for threads, memory, places in self.access(address, values[0].nbytes):
                    values[threads] = memory[places].view(values.dtype)
                for d, value in zip(ds, values.T, strict=True):
                    self.set(d, value, kind)
            case ["st", "global", *_], [address, *sources]:
                values = np.stack([self.get(x, kind) for x in sources], axis=1)
                values = values.astype(f"uint{_bits(kind)}")
                for threads, memory, places in self.access(address, values[0].nbytes):
                    _writable(memory)[places] = values[threads].view(np.uint8)
            case ["atom", "global", operation], [d, address, *sources]:
                arguments, olds = [self.get(x, "u32") for x in sources], np.zeros(self.count, int)
                for threads, memory, places in self.access(address, 4):
                    words = _writable(memory).view(np.uint32)
                    for thread, word in zip(threads, places[:, 0] // 4, strict=True):
                        olds[thread] = words[word]
                        given = (argument[thread] for argument in arguments)
                        words[word] = _ATOMIC[operation](words[word], *given)
                self.set(d, olds, kind)
            case ["setp", test, *join], [d, a, b, *p] if len(p) == len(join):
                a, b = self.get(a, kind), self.get(b, kind)
                result = getattr(operator, test)(a, b) & (a == a) & (b == b)  # False for NaN.
                if join:
                    result = _ALU[join[0]](1, result, self.get(p[0], "pred"))
                self.set(d, result, "pred")
            case ["cvt", "rn", "f32"], [d, a]:
                self.set(d, self.get(a, kind).astype(np.float32), "f32")
            case ["cvt", "rn", "bf16"], [d, a]:
                self.set(d, self.get(a, kind).astype(bfloat16).view(np.uint16), "u16")
            case ["cvt", "f32"], [d, a] if kind == "bf16":
                self.set(d, self.get(a, "u16") << 16, "u32")
            case ["cvt", to], [d, a]:
                self.set(d, self.get(a, kind), to)
            case [operation, *_], [d, *sources] if kind == "f32" and operation in _FLOAT:
                function = _FLOAT.get(".".join(name), _FLOAT[operation])
                with np.errstate(all="ignore"):
                    exact = function(*(self.get(x, kind).astype(float) for x in sources))
                    self.set(d, exact.astype(np.float32), kind)
            case ["prmt"], [d, a, b, selector]:
                source, selector = (
                    self.get(a, kind) | self.get(b, kind) << 32,
                    self.get(selector, kind),
                )
                result = np.zeros_like(source)
                for i in range(4):
                    byte = source >> 8 * (selector >> 4 * i & 7) & 0xFF
                    result |= np.where(selector >> 4 * i & 8, (byte >> 7) * 0xFF, byte) << 8 * i
                self.set(d, result, kind)
            case ["mul" | "mad", "wide"], [d, a, b, *c]:
                wide = f"{kind[0]}{2 * _bits(kind)}"
                addend = self.get(c[0], wide) if c else 0
                self.set(d, self.get(a, kind) * self.get(b, kind) + addend, wide)
            case ["shl" | "shr" as op], [d, a, b]:
                x = self.get(a, kind)
                by = np.minimum(self.get(b, "u32"), _bits(kind)).astype(x.dtype)
                self.set(d, x << by if op == "shl" else x >> by, kind)
            case ["bfe"], [d, a, start, length] if start.isdigit() and length.isdigit():
                field = self.get(a, kind) >> int(start)
                self.set(d, field, f"{kind[0]}{length}")
            case _, [d, *sources] if (alu := _ALU.get(".".join(name))) and (
                len(sources) == alu.__code__.co_argcount - 1
            ):
                self.set(d, alu(_bits(kind), *(self.get(x, kind) for x in sources)), kind)
            case _:
                raise PtxError("unknown form of operands")

    def access(self, operand, size):
        """For each buffer addressed: its threads, its bytes, and each thread's places in them."""
        base, _, offset = operand.strip("[]").partition("+")
        threads = np.flatnonzero(self.active)
        threads = threads[np.argsort(self.precedence[threads])]
        addresses = self.get(base, "s64")[threads] + int(offset or 0)
        self.sectors.update(
            zip((threads // WARP).tolist(), (addresses // SECTOR).tolist(), strict=True)
        )
        params, starts = np.divmod(addresses - _SPACING, _SPACING)
        for param in np.unique(params):
            start = starts[params == param]
            if (start % size).any():
                raise PtxError(f"misaligned: parameter {param}")
            if not 0 <= param < len(self.memory) or start.max() + size > len(self.memory[param]):
                raise PtxError(f"out of bounds: parameter {param}, byte {start.max()}")
            yield threads[params == param], self.memory[param], start[:, None] + np.arange(size)
