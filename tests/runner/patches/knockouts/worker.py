"""Runs tasks as a worker does, on a socket whose other end is a thread. It needs none of the patches."""

import socket
import threading
import uuid
from collections import defaultdict
from datetime import UTC, datetime

import msgspec
import structlog
from airflow.sdk import DAG, TaskInstanceState, task
from airflow.sdk.api.datamodels._generated import TaskInstance, TIRunContext
from airflow.sdk.execution_time import comms, task_runner
from pydantic import TypeAdapter

from taskiter_runner.sdk.in_memory import RUN_ID, _dag_run, _Server

XCOMS = defaultdict(list)
"""By Dag id: ``[task id, key, map index, stored value]``."""

_REQUESTS = TypeAdapter(comms.ToSupervisor)
_REPLIES = TypeAdapter(comms.ToTask)


class Failed(Exception):
    pass


class Run:
    """A run of a Dag. The last one made gets the requests."""

    current = None

    def __init__(self, dag):
        self.dag, self.requests = dag, []
        self._servers, self._tries = {}, defaultdict(int)
        self._xcoms, self._states = {}, {}
        Run.current = self
        if not hasattr(task_runner, "SUPERVISOR_COMMS"):
            ours, theirs = socket.socketpair()
            task_runner.SUPERVISOR_COMMS = comms.CommsDecoder(socket=ours, body_decoder=_REPLIES, err_decoder=_REPLIES)
            threading.Thread(target=_serve, args=(theirs,), daemon=True).start()

    def task(self, task_id, map_index=-1):
        """Run the next try. Return what it has returned, as that is stored, or raise `Failed`."""
        self._instance = instance = task_id, map_index
        self._tries[instance] += 1
        node = self.dag.get_task(task_id)
        from_server = self.from_server(
            max_tries=node.retries,
            should_retry=self._tries[instance] <= node.retries,
            xcom_keys_to_clear=[
                key for (of, key), stored in self._xcoms.items() if of == task_id and map_index in stored
            ],
        )
        ti = task_runner.RuntimeTaskInstance.model_construct(
            **self.address(task_id, map_index).model_dump(exclude_unset=True),
            task=node,
            _ti_context_from_server=from_server,
            max_tries=node.retries,
            start_date=datetime.now(UTC),
            state=TaskInstanceState.RUNNING,
        )
        context, log = ti.get_template_context(), structlog.get_logger(logger_name="task")
        state, _, error = task_runner.run(ti, context, log)
        self._states[instance] = state.value
        task_runner.finalize(ti, state, context, log, error)
        if error is not None:
            raise Failed(f"{type(error).__name__}: {error}") from error
        return self._xcoms.get((task_id, "return_value"), {}).get(map_index)

    def all(self):
        """Run each task in order, a mapped one twice, and return what the last has returned."""
        for node in self.dag.topological_sort():
            is_expanded = node.is_mapped or node.get_closest_mapped_task_group()
            for map_index in (0, 1) if is_expanded else (-1,):
                returned = self.task(node.task_id, map_index)
        return returned

    def from_server(self, max_tries=0, **fields):
        dag_run = _dag_run({"dag_id": self.dag.dag_id, "run_id": RUN_ID}, {}, datetime(2026, 1, 1, tzinfo=UTC))
        return TIRunContext(dag_run=dag_run, max_tries=max_tries, **fields)

    def address(self, task_id, map_index=-1):
        return TaskInstance(
            id=uuid.uuid4(),
            dag_version_id=uuid.uuid4(),
            dag_id=self.dag.dag_id,
            run_id=RUN_ID,
            task_id=task_id,
            map_index=map_index,
            try_number=self._tries[task_id, map_index],
        )

    def keep(self):
        """Leave its XComs for other Dags to read."""
        rows = [[*address, *each] for address, stored in self._xcoms.items() for each in stored.items()]
        XCOMS[self.dag.dag_id] = rows

    def sent(self, kind):
        return [request for request in self.requests if type(request).__name__ == kind]

    def answer(self, request):
        self.requests.append(request)
        xcoms = self._xcoms
        if getattr(request, "dag_id", self.dag.dag_id) != self.dag.dag_id:
            xcoms = defaultdict(dict)
            for task_id, key, map_index, value in XCOMS[request.dag_id]:
                xcoms[task_id, key][map_index] = value
            return _Server(xcoms).answer(request)
        match request:
            case comms.GetXComSequenceItem():
                values = list(xcoms[request.task_id, request.key].values())
                if request.offset < len(values):
                    return comms.XComSequenceIndexResult(root=values[request.offset])
                return comms.ErrorResponse()
            case comms.GetTaskStates():
                states = {
                    task_id if index < 0 else f"{task_id}_{index}": state
                    for (task_id, index), state in self._states.items()
                    if task_id in request.task_ids
                }
                return comms.TaskStatesResult(task_states={RUN_ID: states})
            case comms.ClearTaskStateStore():
                del self._servers[self._instance]
                return None
            case comms.GetTICount():
                return comms.TICount(count=0 if request.states else 2)
        return self._servers.setdefault(self._instance, _Server(xcoms)).answer(request)


def _serve(sock):
    stream = sock.makefile("rb")
    while length := int.from_bytes(stream.read(4)):
        frame = msgspec.msgpack.decode(stream.read(length), type=comms._RequestFrame)
        try:
            part, reply = "body", Run.current.answer(_REQUESTS.validate_python(frame.body))
        except Exception as error:
            part, reply = "error", comms.ErrorResponse(error="API_SERVER_ERROR", detail={"message": repr(error)})
        sock.sendall(comms._ResponseFrame(frame.id, **{part: reply and reply.model_dump()}).as_bytes())


def warm_up():
    """Have Airflow load what it loads for its first task, and leave no thread to be forked."""
    from airflow.serialization.serialized_objects import DagSerialization

    with DAG("warm") as dag:
        task(lambda: 1, task_id="one")()
    DagSerialization.to_dict(dag)
    task_runner.SUPERVISOR_COMMS = type("Comms", (), {"send": lambda self, msg: Run.current.answer(msg)})()
    Run(dag).all()
    del task_runner.SUPERVISOR_COMMS
