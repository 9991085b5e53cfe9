"""Reads a bucket's rollouts back as text, beside the verdicts on them. It writes nothing."""

from collections.abc import Iterator, Mapping
from typing import Any

from pulse_rl._errors import CorruptError, NotFoundError
from pulse_rl._rl.policy import load_tokenizer
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket, in_parallel
from pulse_rl._rl.roles.config import Config, matching_key
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.uploads import Rejected, Response, max_upload_bytes, sha256, unpack
from pulse_rl._rl.roles.verdicts import GroupRewards, Verdict, read_verdict
from pulse_rl._rl.roles.windows import Window


class RolloutReader:
    """With `worker`, which is the start of a key, it reads only that worker's."""

    def __init__(self, config: Config, worker: str | None) -> None:
        self._config = config
        self._bucket = bucket = Bucket(config.bucket, config.settings.poll)
        trainer = config.public_keys("trainer")
        keys = map(layout.window, layout.window_numbers(bucket.keys(layout.WINDOWS)))
        found = in_parallel(lambda key: bucket.read(Window, key, trainer), keys)
        self.windows = [window for window in found if window is not None]
        if not self.windows:
            raise NotFoundError(f"{config.bucket} holds no run")
        workers = (key for window in self.windows for key in window.workers)
        self._worker = worker and matching_key(worker, workers)
        self._task = config.load_task(scoring=False)
        # A worker's or validator's machine has the model only as its copy from the stream.
        copies = config.path(config.settings.state).glob("*/model/tokenizer_config.json")
        copy = None if config.trainer_state.is_dir() else next(copies, None)
        self._tokenizer = load_tokenizer(copy.parent if copy else config.model_name_or_path())

    def window(self, number: int | None) -> Window:
        """By default, the newest that has a verdict."""
        if number is None:
            judged = (w for w in reversed(self.windows) if any(map(self._verdicts, self._ids(w))))
            return next(judged, self.windows[-1])
        for window in self.windows:
            if window.number == number:
                return window
        first, last = self.windows[0].number, self.windows[-1].number
        raise NotFoundError(f"the bucket has windows {first} to {last}, and not {number}")

    def groups(self, window: Window) -> Iterator[dict[str, Any]]:
        self._config.check_task(self._task, window.rules)
        for upload_id in self._ids(window):
            yield from self._groups_of(window, upload_id)

    def _ids(self, window: Window) -> list[UploadId]:
        return [one for one in window.upload_ids() if self._worker in (None, one.worker)]

    def _verdicts(self, upload_id: UploadId) -> dict[str, Verdict]:
        window = next(one for one in self.windows if one.number == upload_id.window)
        read = {v: read_verdict(self._bucket, window.run, v, upload_id) for v in window.validators}
        return {validator: verdict for validator, verdict in read.items() if verdict is not None}

    def _groups_of(self, window: Window, upload_id: UploadId) -> Iterator[dict[str, Any]]:
        verdicts = self._verdicts(upload_id)
        place = {"window": window.number, "version": window.version, "worker": upload_id.worker}
        try:
            groups = self._read_upload(window, upload_id, verdicts)
        except (Rejected, CorruptError) as error:
            empty: dict[str, Any] = {
                "group": None,
                "prompt": None,
                "error": str(error),
                "rollouts": [],
            }
            yield place | empty | {"verdicts": _outcomes(verdicts, None)}
            return
        scored = {one.group: one for v in reversed(verdicts.values()) for one in v.groups}
        for group, assignment in enumerate(window.assignments(upload_id.worker)[: len(groups)]):
            yield place | {
                "group": group,
                "prompt": self._task.train[assignment.problem].prompt,
                "error": "",
                "rollouts": [
                    self._rollout(response, scored.get(group), index)
                    for index, response in enumerate(groups[group])
                ],
                "verdicts": _outcomes(verdicts, group),
            }

    def _read_upload(
        self, window: Window, upload_id: UploadId, verdicts: Mapping[str, Verdict]
    ) -> list[list[Response]]:
        """What was judged, and not what the worker may have written since."""
        judged = max(verdicts.items(), key=lambda signed: signed[1].accepted, default=None)
        key = layout.upload(upload_id)
        if judged and judged[1].accepted:
            key = layout.accepted(judged[0], upload_id, judged[1].sha256)
        body = self._bucket.get(key, max_upload_bytes(window.rules))
        if judged and (body is None or sha256(body) != judged[1].sha256):
            raise CorruptError("it has been changed or deleted since its verdict")
        return [] if body is None else unpack(body, window, upload_id.worker)

    def _rollout(
        self, response: Response, scored: GroupRewards | None, index: int
    ) -> dict[str, Any]:
        size = len(self._tokenizer)
        known = [token for token in response.tokens if token < size]
        return {
            "text": self._tokenizer.decode(known, skip_special_tokens=True),
            "tokens": len(response.tokens),
            "reward": scored and scored.rewards[index],
            "correct": scored and scored.correct[index],
            "error": scored.errors[index] if scored and scored.errors else "",
        }


def _outcomes(verdicts: Mapping[str, Verdict], group: int | None) -> list[dict[str, Any]]:
    outcomes = []
    for validator, verdict in verdicts.items():
        accepted = any(one.group == group for one in verdict.groups)
        reason, detail = ("", "") if accepted else (verdict.reason, verdict.detail)
        outcomes.append(
            {"validator": validator, "accepted": accepted, "reason": reason, "detail": detail}
        )
    return outcomes
