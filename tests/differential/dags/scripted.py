"""A trigger that does as it is told. The triggerer imports it from here."""

import asyncio

from airflow.triggers.base import BaseTrigger, TaskFailedEvent, TaskSkippedEvent, TaskSuccessEvent, TriggerEvent


class Scripted(BaseTrigger):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def serialize(self):
        return "scripted.Scripted", {"how": self.how}

    async def run(self):
        if self.how == "hang":
            await asyncio.Event().wait()
        elif self.how == "raise":
            raise ConnectionError("no route")
        elif self.how == "end":
            yield TaskSuccessEvent(xcoms={"return_value": "from the trigger"})
        elif self.how == "end skipped":
            yield TaskSkippedEvent()
        elif self.how == "end failed":
            yield TaskFailedEvent()
        else:
            yield TriggerEvent([self.how, self.task_instance.map_index])
