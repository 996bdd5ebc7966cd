"""Judging what a downstream task reads, and what is stored, by what the `Reference` of each task instance allows."""

import base64
import binascii
import re
import zlib
from contextlib import suppress

import zstandard

from .reference import require


class Ending:
    """The last tries of a task, or of all its shares, and what was read after them."""

    def __init__(self, dag, references, listing, seen):
        self._dag, self._references, self._listing, self._seen = dag, references, listing, seen
        self._outcomes = {
            call.result(row): (reference, call, row)
            for reference in references
            for each in reference.tries
            for call in each.calls
            for row in call.succeeded
        }

    def check_green(self):
        records, given = self._seen.records, len(self._listing)
        self.check_records()
        failed = sum(record.state == "failed" for record in records)
        require(failed <= self._dag.tolerated, "green with too many failures", failed)
        arguments = [reference.tries[-1].arguments for reference in self._references]
        require(all(each == arguments[0] for each in arguments), "shares with different arguments are joined", "")
        kept = [self._outcomes[record.value][1] for record in records[given:] if record.state == "success"]
        self._references[0].check_remembered([name_of(record) for record in records[given:]], kept)
        values = [record.value for record in records if record.state == "success"]
        if self._seen.result is None:  # The task was skipped.
            require(not records, "skipped with items", records)
            return
        require(self._seen.result == values, "the result is not that of the records", (self._seen.result, values))
        if self._dag.pushes:
            self._check_pushed(values)
        if self._dag.callbacks:
            self._check_callbacks([record.value for record in records[:given] if record.state == "success"])

    def check_records(self):
        records = self._seen.records
        shown = [record.value or record.state for record in records]
        is_whole = len(records) >= len(self._listing) and all(each.state in ("success", "failed") for each in records)
        require(is_whole, "the records are short or unfinished", f"{shown} for {self._listing}")
        require([each.index for each in records] == [*range(len(records))], "the records are out of order", shown)
        may_have_failed = set().union(*(each.may_have_failed(each.tries[-1]) for each in self._references))
        for record, given in zip(records, [*self._listing, *[None] * len(records)], strict=False):
            name = given.name if given else name_of(record)
            require(name_of(record) in (name, None), "a record is another item's", f"{shown} for {self._listing}")
            if self._dag.keyed:
                require(str(record.key).startswith(f"{name}:"), "a record has another's key", (name, record.key))
            if record.state == "failed":
                require(name in may_have_failed, "an old failure stands", name)
                continue
            require(record.value in self._outcomes, "a result that no call returned", record.value)
            reference, call, row = self._outcomes[record.value]
            require(given in (row, None), "a result is for another input", f"{shown} for {self._listing}")
            objection = reference.objection(call, row)
            require(not objection, f"a result has outlived {objection}", record.value)
            require(call.is_committed, "a success was never committed", record.value)

    def _check_pushed(self, values):
        """A batch pushes for all its items, so one that has failed may be there too, but once."""
        pushed = [each for of_call in self._seen.pushed for each in of_call]
        failed = [name_of(record) for record in self._seen.records if record.state == "failed"]
        of_failed = [each[0] for each in pushed if each not in values]
        detail = f"{pushed} for {values}"
        require(set(values) <= set(pushed), "a push is lost", detail)
        is_once = len({each[0] for each in pushed}) == len(pushed)
        require(is_once and (None in failed or set(of_failed) <= set(failed)), "a push is doubled or stale", detail)
        require(self._dag.batch or [each for each in pushed if each in values] == values, "pushes out of order", detail)

    def _check_callbacks(self, values):
        for value in values:
            reference, call, _ = self._outcomes[value]
            later = {name for each in reference.tries for name, number in each.callbacks if number > call.number}
            is_due = len(call.succeeded) == len(call.rows)
            require(not is_due or later & {row.name for row in call.rows}, "a success callback never ran", value)


def name_of(record):
    """Return the name of the item that a user would take it for, if anything in it tells."""
    if record.state == "success":
        return str(record.value)[0]
    if isinstance(record.key, str):
        return record.key[0]
    row = (record.input or {}).get("row")
    return row["name"] if isinstance(row, dict) else None


def check_no_secret(secret, key, stored):
    require(not _reveals(secret.encode(), key.encode() + b" " + stored), "a secret is stored in clear", key)


def _without_zstd(data):
    """Add what each frame in it holds. In a checkpoint's chunk there are frames inside a frame."""
    for found in list(re.finditer(re.escape(zstandard.FRAME_HEADER), data)):
        with suppress(zstandard.ZstdError):
            data += _without_zstd(zstandard.ZstdDecompressor().decompressobj().decompress(data[found.start() :]))
    return data


def _reveals(secret, data):
    """Encoding and compressing hide nothing. A new way to do either belongs here."""
    if secret in data:
        return True
    for text in re.findall(rb"[A-Za-z0-9+/]{24,}={0,2}", data):
        with suppress(binascii.Error):
            data = base64.b64decode(text)
            with suppress(zlib.error):
                data = zlib.decompressobj().decompress(data)
            data = _without_zstd(data)
            if _reveals(secret, data):
                return True
    return False
