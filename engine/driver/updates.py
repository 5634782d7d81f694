"""Takes the ranks through an update: begin, buckets, commit."""

from collections.abc import Mapping

from engine.driver.ledger import Ledger
from engine.driver.recovery import Recovery
from engine.errors import RequestError
from engine.protocol.commands import (
    AbandonUpdate,
    Bucket,
    Command,
    FinishUpdate,
    JoinGroup,
    LeaveGroup,
    MissUpdate,
    StartUpdate,
    UpdateWeights,
)
from engine.protocol.steps import Workers


class Updates:
    def __init__(self, ledger: Ledger, recovery: Recovery) -> None:
        self.is_in_group = False
        self._ledger = ledger
        self._recovery = recovery

    def obey(self, command: Command, workers: Workers) -> None:
        ledger = self._ledger
        match command:
            case UpdateWeights():
                self._update_at_once(command, workers)
            case StartUpdate():
                _tell(workers, command)
                ledger.begin()
            case Bucket():
                self._write(command, workers)
            case FinishUpdate(label, version):
                ledger.commit(version, label, is_kept=False)
            case AbandonUpdate(reason):
                ledger.abandon(reason)
            case MissUpdate(names):
                ledger.miss(names)
            case JoinGroup():
                self._leave(workers)
                _tell(workers, command)
                self.is_in_group = True
            case LeaveGroup():
                self._leave(workers)
            case _:
                raise RequestError(f"the driver can't obey {type(command).__name__}")

    def note_loss(self) -> None:
        """New ranks get only what was kept."""
        self.is_in_group = False
        self._ledger.reload()

    def _update_at_once(self, update: UpdateWeights, workers: Workers) -> None:
        written = _tell(workers, update)
        ledger = self._ledger
        ledger.begin()
        if not isinstance(update.weights, Mapping):  # A checkpoint settles all.
            written += ledger.owed | ledger.unkept
        ledger.note(written)
        ledger.commit(update.version, label=None, is_kept=update.keep)
        ledger.miss(update.missed)
        self._recovery.remember(update)

    def _write(self, bucket: Bucket, workers: Workers) -> None:
        try:
            if isinstance(bucket.tensors, RequestError):
                raise bucket.tensors
            self._ledger.check_open()
            written, refusal = workers.control(bucket)
            self._ledger.note(written)
            if refusal:
                raise RequestError(refusal, "weights")
        except RequestError as error:
            self._ledger.abandon(str(error))
            if bucket.may_be_broadcast:  # The next would get the rest of this one's tensors.
                self._leave(workers)
            raise

    def _leave(self, workers: Workers) -> None:
        self.is_in_group = False
        _tell(workers, LeaveGroup())


def _tell(workers: Workers, command: Command) -> list[str]:
    written, refusal = workers.control(command)
    if refusal:
        raise RequestError(refusal, "init_info" if isinstance(command, JoinGroup) else "weights")
    return written
