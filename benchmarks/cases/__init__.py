"""
The cases by name. Each takes the bench and yields rows. Beyond the method in docs/performance.md:

- s3, sql, http-operator: The operators and the hook have ``reuse_hooks=True``.
- defaults: The same two operators with no ``ItemPolicy``, on fewer items.
- budget: The window is 5 s, so that a run spans four. That leaves less room for a request's delay than a minute does.
- rate-limit: The service answers 429 with ``Retry-After: 1`` above 200 requests a second, and fails 5% of calls. So
  95% is the most possible.
- waiting-threads: The service answers nobody until all 1,000 requests are waiting.
- no-op, classic: Two at a time, one for each CPU. The operator's field is ``{{ ti.map_index }}``, so it renders
  differently for each item.
- http: Both sides share one aiohttp session, against a local service in another process.
- features: No option turns reporting off, so that Dag replaces the reporter's methods with empty ones.
- spread: With LocalExecutor on one machine, shares add no speed. The case checks the order.
- million: A product of 1,000 x 1,000 against one of 100 x 1,000, each followed by a second iterated task and a sum.
- large-results: The task's whole peak, for results that compress well. The API server's resident size, sampled while
  a result of random hexadecimal digits is stored and read.
- many-large: Random text, which does not compress. The plain task pushes it as XComs of the largest
  size that every database takes.
- retry, last-release: The earlier release's code runs the same Dag on the same Airflow.
- reshuffled: The retry reads the same list through a ``.map()`` that scatters it.
- pipeline: CSV files of 40 KB. All sides run the same four functions: 8 gets, a parser for each CPU, 4 calls with
  batches of 20, and 4 inserts. The group has 200 items in flight, the hand-written queues hold 50 each, and Spdl's
  have their default size. The bytes are the bodies of all the task's requests.
- pipeline-ported: Times count from the start of the first step's task instance. The chain passes the contents through
  XComs. Under ``group.expand()`` each task instance opens its own client, and calls the API for one object.
- steps: Every step's result is stored. Each pool and each stage of Spdl has a thread for each CPU. Spdl runs once,
  over 20,000 items.
- steps-memory: One step makes 5 MB of ``bytes`` and a second hands them on. The last waits 50 ms, 10 wide.
- long-resume: 5,000 items of 15 ms in a row, with a checkpoint every 15 ms. The last item fails once.
- object-storage: The common-io backend on local files, with a threshold of 10 KB. It counts the bodies of all the
  task's requests, so checkpoints that are later deleted count too.
- bystanders: Two Python environments that differ only in this package. The task runs through ``execute_workload``.
- mapped-read: The time of the reading loop inside the task, against the same task with ``[taskiter] enabled =
  False``. One upstream instance runs, and the other rows are inserted directly.
"""

from benchmarks.cases import (
    checkpoints,
    controls,
    costs,
    deferral,
    groups,
    incremental,
    jobs,
    limits,
    providers,
    records,
    scale,
    sizes,
    throughput,
)

CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        providers.s3,
        providers.sql,
        providers.http_operator,
        providers.defaults,
        jobs.listing,
        jobs.batches,
        jobs.adaptive,
        jobs.budget,
        groups.pipeline,
        groups.pipeline_ported,
        groups.steps,
        groups.steps_memory,
        groups.steps_retry,
        throughput.no_op,
        throughput.classic,
        throughput.failing,
        throughput.one_item,
        throughput.waits,
        throughput.http,
        throughput.wide,
        scale.million,
        sizes.large_results,
        sizes.many_large,
        scale.mapped_read,
        scale.first_of_large,
        costs.features,
        costs.last_release,
        costs.bystanders,
        records.records,
        records.reshuffled,
        records.rerun,
        incremental.nightly,
        incremental.unchanged,
        checkpoints.retry,
        checkpoints.long_resume,
        checkpoints.object_storage,
        deferral.deferrable,
        deferral.waiting_threads,
        controls.rate_limit,
        limits.two_limits,
        limits.tenants,
        limits.many_values,
        limits.brake,
        limits.steering,
        limits.even_shares,
        controls.processes,
        controls.spread,
    )
}
