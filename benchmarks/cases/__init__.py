"""The cases by name. Each takes the bench and yields rows."""

from benchmarks.cases import checkpoints, controls, costs, deferral, jobs, providers, records, scale, sizes, throughput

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
        checkpoints.retry,
        checkpoints.long_resume,
        checkpoints.object_storage,
        deferral.deferrable,
        deferral.waiting_threads,
        controls.rate_limit,
        controls.processes,
        controls.spread,
    )
}
