"""Takes the ranks through an update: begin, buckets, commit."""

from collections.abc import Mapping

from engine.driver.ledger import Ledger
from engine.driver.recovery import Recovery
from engine.driver.slumber import Slumber
from engine.errors import RequestError
from engine.protocol.commands import (
    AbandonUpdate,
    Bucket,
    Command,
    FinishUpdate,
    JoinGroup,
    LeaveGroup,
    MissUpdate,
    ReloadWeights,
    Signed,
    StartUpdate,
    UpdateWeights,
)
from engine.protocol.steps import Workers


class Updates:
    def __init__(self, ledger: Ledger, recovery: Recovery, slumber: Slumber) -> None:
        self.is_in_group = False
        self._ledger = ledger
        self._recovery = recovery
        self._slumber = slumber
        self._trainer_id: str | None = None  # Of the open update.
        self._group_owner: str | None = None

    def obey(self, command: Command, workers: Workers) -> None:
        ledger = self._ledger
        if isinstance(command, UpdateWeights | ReloadWeights | StartUpdate):
            self._slumber.check_weights()  # They can't fall asleep during an update.
        match command:
            case ReloadWeights():
                self._reload(workers)
            case UpdateWeights():
                self._update_at_once(command, workers)
            case StartUpdate():
                _tell(workers, command)
                ledger.begin()
                self._trainer_id = command.trainer_id
            case Bucket():
                self._take(command, workers)
            case FinishUpdate(label, version):
                self._check_trainer(command)
                ledger.commit(version, label, is_kept=False)
            case AbandonUpdate(reason):
                if command.covers(self._trainer_id):
                    ledger.abandon(reason)
            case MissUpdate(names):
                ledger.miss(names)
            case JoinGroup():
                self._leave(workers)
                _tell(workers, command)
                self.is_in_group = True
                self._group_owner = command.trainer_id
            case LeaveGroup():
                self._leave(workers)
            case _:
                raise RequestError(f"the driver can't obey {type(command).__name__}")

    def note_loss(self) -> None:
        """New ranks get only what was kept."""
        self.is_in_group = False
        self._ledger.reload("a rank was replaced")

    def _check_trainer(self, command: Signed) -> None:
        """A refusal here leaves the other trainer's update open."""
        if self._ledger.is_open:
            command.check_is_from(self._trainer_id)

    def _reload(self, workers: Workers) -> None:
        ledger = self._ledger
        ledger.begin()
        try:
            for command in self._recovery.reloads():
                ledger.note(_tell(workers, command))
        except RequestError as error:
            ledger.abandon(str(error))
            raise
        ledger.reload("a trainer sent some, which reload_weights can't bring back")

    def _update_at_once(self, update: UpdateWeights, workers: Workers) -> None:
        written = _tell(workers, update)
        ledger = self._ledger
        ledger.begin()
        if not isinstance(update.weights, Mapping):  # A checkpoint settles all.
            written += ledger.owed | ledger.unkept
        ledger.note(written)
        ledger.commit(update.version, label=None, is_kept=update.is_kept)
        ledger.miss(update.missed)
        self._recovery.remember(update)

    def _take(self, bucket: Bucket, workers: Workers) -> None:
        try:
            self._check_trainer(bucket)
            self._write(bucket, workers)
        except RequestError:
            if bucket.may_be_broadcast and bucket.trainer_id == self._group_owner:
                self._leave(workers)  # The next would get the rest of this one's tensors.
            raise

    def _write(self, bucket: Bucket, workers: Workers) -> None:
        try:
            if isinstance(bucket.tensors, RequestError):
                raise bucket.tensors
            self._ledger.check_open()
            if bucket.may_be_broadcast and self.is_in_group:
                bucket.check_is_from(self._group_owner, "joined group")
            written, refusal = workers.control(bucket)
            self._ledger.note(written)
            if refusal:
                raise RequestError(refusal, "weights")
        except RequestError as error:
            self._ledger.abandon(str(error))
            raise

    def _leave(self, workers: Workers) -> None:
        self.is_in_group = False
        _tell(workers, LeaveGroup())


def _tell(workers: Workers, command: Command) -> list[str]:
    written, refusal = workers.control(command)
    if refusal:
        raise RequestError(refusal, "init_info" if isinstance(command, JoinGroup) else "weights")
    return written
