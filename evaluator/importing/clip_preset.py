"""The base of the presets that read a directory of files as clips of motion."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from motionboard.evaluator.allocator import raise_mmap_threshold
from motionboard.evaluator.errors import Refusal, format_list
from motionboard.evaluator.family import DatasetPreset
from motionboard.evaluator.importing.notes import Note
from motionboard.evaluator.protocol import ProgressCallback, Protocol

if TYPE_CHECKING:
    from motionboard.evaluator.benchmark import Benchmark, Origin
    from motionboard.evaluator.importing.clips import Clip


@dataclass(frozen=True)
class ImportContext:
    """The options of one import, as a reader needs them."""

    protocol: Protocol
    origin: Origin
    sealed: bool
    progress: ProgressCallback
    note: Note

    def check_completeness(self, mismatches: Sequence[str]) -> None:
        """Report how the files differ from the real dataset, or refuse them if it is claimed."""
        from motionboard.evaluator.importing.sealing import suggest_official

        dataset = self.protocol.dataset
        problem = f"This is not the whole official {dataset}: {format_list(mismatches, 40)}"
        if self.origin == "official" and mismatches:
            raise Refusal.from_mismatch(
                problem,
                expected="every file as it was released",
                fix="Complete the download, or leave out --official to import it as your own data",
            )
        if self.origin == "own" and mismatches:
            self.note(f"{problem}.")
        elif self.origin == "own":
            suggest_official(self.protocol, self.note)

    def track_progress[Item](self, items: Collection[Item]) -> Iterator[Item]:
        """Yield `items`, and report each as completed when the next is requested."""
        for index, item in enumerate(items):
            self.progress(index, len(items))
            yield item
        self.progress(len(items), len(items))

    def list_starts(self, frame_count: int, stride: int) -> range:
        """Return every `stride`-th start of a window that fits in `frame_count` frames."""
        return range(0, frame_count - self.protocol.observed - self.protocol.future + 1, stride)


@dataclass(frozen=True, eq=False)
class ClipPreset(DatasetPreset):
    @abstractmethod
    def read_clips(self, directory: Path, context: ImportContext) -> Iterator[Clip]:
        """Yield the clips of the files in `directory`, those of the test split first."""

    def import_dataset(
        self,
        path: Path,
        home: Path,
        name: str,
        *,
        origin: Origin = "own",
        sealed: bool | None = None,
        private: Collection[str] = (),
        progress: ProgressCallback = lambda done, total: None,
        note: Note = lambda text: None,
    ) -> Benchmark:
        from motionboard.evaluator.importing.clips import import_clips
        from motionboard.evaluator.importing.sealing import resolve_sealed

        raise_mmap_threshold()
        sealed = resolve_sealed(sealed, origin=origin, has_private=bool(private), note=note)
        clips = self.read_clips(path, ImportContext(self.protocol, origin, sealed, progress, note))
        return import_clips(
            self.protocol, clips, home, name, origin=origin, sealed=sealed, private=private
        )
