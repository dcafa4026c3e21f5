"""Notice memory that grows from step to step, and name its holder."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fepipe._core import checks
from fepipe._core.blame import warn
from fepipe.backends._registry import loaded_backends
from fepipe.debug._listing import in_units
from fepipe.debug._memory._holders import Census, Holder, Named, census, grown
from fepipe.debug._memory._usage import MemoryUsage, memory_usage, release_unused_memory

_STRETCHES = 4
# Allocators creep for a while in healthy runs, so growth that nothing explains must be this many times larger.
_UNEXPLAINED = 8


@dataclass(frozen=True)
class Leak:
    """Steady growth.

    Attributes:
        place: "process", or a device's name.
        step: when it was confirmed.
        holders: what grew along with it, the likeliest first. It is empty if none was found.
    """

    place: str
    step: int
    bytes_per_step: float
    holders: list[Holder]

    def __str__(self) -> str:
        whose = "The process's memory" if self.place == "process" else f"The memory of {self.place}"
        lines = [f"{whose} grows steadily, by {in_units(self.bytes_per_step)} a step (seen up to step {self.step})."]
        for place, holder in enumerate(self.holders):
            what = f"{in_units(holder.added)}" if holder.unit == "bytes" else f"{holder.added:,} {holder.unit}"
            if holder.unit == "items" and not holder.keeps_graphs:
                what += f", about {in_units(holder.size)}"
            lead = "Also growing" if place else "The likely holder"
            lines.append(f"{lead}: {holder.name}, a {holder.kind} that has just gained {what}.")
            if holder.keeps_graphs:
                lines.append(
                    "It keeps the graphs of past steps alive. Keep a number instead, as from "
                    "fepipe.backends.to_number(loss), or a detached tensor, and keep no tape."
                )
        if not self.holders:
            lines.append(
                "No variable or attribute was found to grow with it. Look at native libraries, at caches, and at "
                "functions that are compiled again for each new shape."
            )
        elif not self.holders[0].keeps_graphs:
            lines.append("Keep a running total or the last few values instead, or write them to disk.")
        return "\n".join(lines)


def _steady_rise(sizes: Sequence[int], least: float) -> tuple[int, int] | None:
    """Return the rise and length of the shortest recent span in each quarter of which memory rose.

    Each point is the lower of two readings, so that a passing spike is no rise.
    """
    stride = 2
    while _STRETCHES * stride + 2 <= len(sizes):
        ends = range(len(sizes) - _STRETCHES * stride, len(sizes) + 1, stride)
        points = [min(sizes[end - 2 : end]) for end in ends]
        rise = points[-1] - points[0]
        if rise >= least and all(b - a >= rise / _STRETCHES / 3 for a, b in itertools.pairwise(points)):
            return rise, _STRETCHES * stride
        stride += (stride + 1) // 2
    return None


class LeakFinder:
    """Watch the memory of any loop: call `step()` once in each turn. It warns of steady growth and names the holder.

    When the memory has risen through each quarter of a recent span, it notes the size of every container and array that
    it can reach from your variables. If the growth continues, a warning names what grew with it, and says whether that
    keeps the graphs of past steps. Growth with no holder is reported only from 8 times `min_growth_mib`, since
    allocators creep in healthy runs.

    Before the first reading, garbage is collected and glibc's free blocks go back to the system, since a leak would
    fill those unseen. TensorFlow's pool of CPU memory cannot be handed back, so the tensors in it are counted as well.

    Args:
        every: read the memory once in this many steps. A verdict takes at least 14 readings.
        min_growth_mib: a smaller rise is passed over.

    Attributes:
        usage: the latest reading, or None.
        leaks: a Leak for each warning. One holder is warned of once.
    """

    def __init__(self, every: int = 10, min_growth_mib: float = 32) -> None:
        self.every = checks.whole_number("every", every)
        self._least = checks.number("min_growth_mib", min_growth_mib, 0.001) * 2**20
        self.usage: MemoryUsage | None = None
        self.leaks: list[Leak] = []
        self._steps = 0
        self._sizes: defaultdict[str, list[int]] = defaultdict(list)
        self._least_rise = self._least
        # The place, its rise and span, how many readings there were, and the census at that time.
        self._suspicion: tuple[str, int, int, int, Census] | None = None

    def step(self) -> None:
        """Count one turn of the loop, and read the memory if a reading is due."""
        self._steps += 1
        if self._steps % self.every == 0:
            self.read(self._steps)

    def read(self, step: int, roots: Sequence[Named] = (), set_aside: int = 0) -> None:
        """Take the reading that is due. The named `roots` are searched first. `set_aside` bytes are meant to grow."""
        if self.usage is None:
            release_unused_memory()
        self.usage = memory_usage()
        self._sizes["process"].append(self.usage.allocated - set_aside)
        # A pool keeps what earlier work has freed, so a leak into it need not make the process grow.
        self._sizes["pool"].append(sum(backend.memory.pooled() for backend in loaded_backends()))
        for device in self.usage.devices:
            self._sizes[device.name].append(device.allocated)
        if self._suspicion is not None:
            self._judge(step, roots, *self._suspicion)
            return
        for place, sizes in self._sizes.items():
            if found := _steady_rise(sizes, self._least_rise):
                self._suspicion = place, *found, len(sizes), census(roots)
                return

    def _judge(
        self, step: int, roots: Sequence[Named], place: str, rise: int, span: int, then: int, before: Census
    ) -> None:
        """Wait half as long again, and see whether the growth has gone on and what has grown with it."""
        sizes = self._sizes[place]
        waited = len(sizes) - then
        if waited < span // 2:
            return
        self._suspicion = None
        gained = min(sizes[-2:]) - min(sizes[then - 2 : then])
        if gained < rise / 6:
            return
        holders = [h for h in grown(roots, before) if h.size >= gained / 5 or (h.keeps_graphs and h.added >= waited)]
        self._least_rise = 2 * rise
        names = [holder.name for holder in holders[:1]]
        is_known = any(names == [holder.name for holder in leak.holders[:1]] for leak in self.leaks)
        if not is_known and (holders or rise >= _UNEXPLAINED * self._least):
            place = "process" if place == "pool" else place
            self.leaks.append(Leak(place, step, (rise + gained) / (span + waited) / self.every, holders[:3]))
            warn(str(self.leaks[-1]))
