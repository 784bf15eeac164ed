"""Takes up an output where an earlier run left it."""

from collections import Counter
from collections.abc import Iterator

from tilewire.batch.identity import Identity, check_same, read_identity, write_identity
from tilewire.batch.inputs import Input, Notes
from tilewire.batch.lines import Line, is_torn, read_line
from tilewire.batch.output import Output
from tilewire.batch.worklist import WorkList
from tilewire.errors import StartupError, quoted


class EarlierRun:
    """Reads and checks the output. Nothing in it changes before `take_over`."""

    def __init__(self, output: Output, work: WorkList, notes: Notes) -> None:
        self.answered = 0
        self.failed: Counter[str] = Counter()
        self._output, self._work = output, work
        self._identity = read_identity(output.job_path)
        self._whole_bytes = 0
        self._needs_rewrite = False
        self._strays = 0
        self._changed: str | None = None

        for number, data in enumerate(output.lines()):
            if self._identity is None:
                raise StartupError(
                    f"{output.path} exists, and no {output.job_path.name} beside it says that it "
                    "is a job to resume; put that file back, or choose another --output"
                )
            if line := read_line(data):
                self._needs_rewrite |= not (self._keep(line, number, notes) and data[-1:] == b"\n")
            elif is_torn(data):
                break
            elif data.strip():
                raise StartupError(
                    f"line {number + 1:,} of {output.path} is not one that tilewire batch wrote; "
                    "delete that line, or choose another --output"
                )
            else:
                self._needs_rewrite = True
            self._whole_bytes += len(data)

    def check(self, identity: Identity) -> None:
        """A job that has no answer yet may change, as when its first options were wrong."""
        if self._identity is not None and (self.answered or self._strays):
            check_same(self._identity, identity, self._output.job_path)
        if self._changed:
            raise StartupError(
                f"the prompt or image of {quoted(self._changed)} has changed since it was "
                f"answered; undo that, delete its line in {self._output.path} to ask again, "
                "or choose another --output"
            )
        if self._strays and not self.answered:
            raise StartupError(
                f"none of the {self._strays:,} answers in {self._output.path} belongs to this "
                "input; choose another --output"
            )

    def take_over(self, identity: Identity) -> None:
        """Leaves only whole lines that will not be asked again."""
        self.check(identity)
        if not self.answered:
            self._work.forget_done()
            self.failed.clear()
            self._output.cut(0)
            self._output.replace_job(write_identity(identity))
        elif self._needs_rewrite:
            self._output.replace_lines(self._kept_lines())
        else:
            self._output.cut(self._whole_bytes)

    def _keep(self, line: Line, number: int, notes: Notes) -> bool:
        one = self._work.find(line.id)
        if line.reason is not None:
            # Any other failure may pass, or be cured by a flag of the server's.
            lasting = line.reason == "INVALID_IMAGE" and one and self._is_same(one, line)
            if not (lasting and self._work.mark_done(line.id, number)):
                return False
            self.failed[line.reason] += 1
        elif not self._work.mark_done(line.id, number):
            raise StartupError(
                f"{self._output.path} has a second line for {quoted(line.id)}, "
                f"line {number + 1:,}; delete one of them"
            )
        elif one is None:
            self._strays += 1
            notes.add("answers kept whose input is gone", quoted(line.id))
        else:
            self.answered += 1
            if self._changed is None and not self._is_same(one, line):
                self._changed = line.id
        return True

    def _is_same(self, one: Input, line: Line) -> bool:
        # A file may be moved away once it is answered.
        sizes = (None, line.file_bytes)
        return one.digest == line.digest and one.file_bytes(self._work.folder) in sizes

    def _kept_lines(self) -> Iterator[bytes]:
        lines = enumerate(self._output.lines())
        for kept in self._work.done_lines():
            yield next(data for number, data in lines if number == kept).rstrip() + b"\n"
