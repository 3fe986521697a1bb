"""Reads kernels out of cubins: their instructions, parameters and resources."""

import dataclasses
import hashlib
import importlib.util
import io
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile

CACHE = Path(__file__).parents[2] / "build" / "gpu-count"

# Attributes in a cubin's .nv.info sections.
_STACK, _PARAMETER, _REGISTERS = 0x12, 0x17, 0x2F


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    lines: Sequence[str]  # The low word of each encoding, which holds any literal, and the text.
    parameters: Sequence[tuple[int, int]]  # The offset and size of each.
    registers: int
    shared_bytes: int
    stack_bytes: int
    tables: bytes


def output_of(command: Sequence[object], folder: str | None = None) -> str:
    """Its warnings are shown only if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def cuda_tool(name: str) -> Path:
    package = importlib.util.find_spec("nvidia.cu13")
    assert package and package.submodule_search_locations
    return Path(package.submodule_search_locations[0], "bin", name)


def _attributes(elf: ELFFile, section: str, wanted: int) -> Iterator[bytes]:
    data, at = elf.get_section_by_name(section).data(), 0
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        size = size if form == 4 else 0  # The other forms hold their value in place of a size.
        if attribute == wanted:
            yield data[at + 4 : at + 4 + size]
        at += 4 + size


def _lines(listing: str, name: str) -> list[str]:
    body = listing.partition(f"\n.text.{name}:")[2].partition("\n//-----")[0]
    labels, lines = {name: 0}, []
    for row in body.splitlines():
        if match := re.match(r"\s+/\*(\w+)\*/\s+(.*?)\s*;\s+/\* 0x(\w+) \*/", row):
            assert int(match[1], 16) == 16 * len(lines)
            lines.append(f"{match[3]} {match[2]}")
        elif row.endswith(":"):
            labels[row[:-1]] = 16 * len(lines)

    def resolve(text: str) -> str:
        text = re.sub(r'\s*\(\*".*"\*\)', "", text)  # A remark, such as that this is a spill.
        return re.sub(r"`\((.*?)\)", lambda m: hex(labels[m[1]]) if m[1] in labels else m[0], text)

    return list(map(resolve, lines))


class Cubin:
    def __init__(self, contents: bytes) -> None:
        self._contents = contents

    def __contains__(self, name: str) -> bool:
        return f".text.{name}\0".encode() in self._contents

    def kernel(self, name: str) -> Kernel:
        # An ELFFile seeks in its stream, so the threads of a sharded call cannot share one.
        elf = ELFFile(io.BytesIO(self._contents))
        symbol = elf.get_section_by_name(f".text.{name}")["sh_info"] & 0xFFFFFF

        def resource(attribute: int) -> int:
            pairs = (struct.unpack("<II", x) for x in _attributes(elf, ".nv.info", attribute))
            return dict(pairs)[symbol]

        parameters = sorted(
            struct.unpack("<4xHHI", x) for x in _attributes(elf, f".nv.info.{name}", _PARAMETER)
        )
        shared = elf.get_section_by_name(f".nv.shared.{name}")
        tables = elf.get_section_by_name(f".nv.constant2.{name}")
        return Kernel(
            name,
            _lines(self._listing(symbol), name),
            [(offset, flags >> 18) for _, offset, flags in parameters],
            resource(_REGISTERS),
            shared["sh_size"] if shared else 0,
            resource(_STACK),
            tables.data() if tables else b"",
        )

    def _listing(self, symbol: int) -> str:
        path = CACHE / "listings" / f"{hashlib.sha1(self._contents).hexdigest()}-{symbol}.txt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                cubin, listing = Path(folder, "cubin"), Path(folder, "listing")
                cubin.write_bytes(self._contents)
                command = [cuda_tool("nvdisasm"), "-c", "-hex", "-fun", symbol, cubin]
                listing.write_text(output_of(command))
                listing.replace(path)
        return path.read_text()


def cubins_in(objects: Sequence[Path]) -> list[Cubin]:
    with tempfile.TemporaryDirectory() as folder:
        for path in objects:
            output_of([cuda_tool("cuobjdump"), "-xelf", "sm_90", path.resolve()], folder)
        return [Cubin(path.read_bytes()) for path in Path(folder).iterdir()]
