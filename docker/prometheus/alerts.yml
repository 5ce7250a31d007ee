# increase() cannot see what a counter held at its first scrape, such as the rebuilds of a start or
# the first request with some status. So rules on rare events also fire for a series that is new.
groups:
  - name: packwell-store
    rules:
      - alert: PackwellRestoreFailed
        expr: packwell_registered{state="failed"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve {{ $value }} of its {{ $labels.kind }}s"
          description: The console names them and the reason. Register the same weights or file again.

      - alert: PackwellEntriesDamaged
        expr: |
          increase(packwell_cache_rebuilt_total{reason!="layout"}[30m]) > 0
          or packwell_cache_rebuilt_total{reason!="layout"} > 0
            unless last_over_time(packwell_cache_rebuilt_total[1d] offset 30m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rebuilt {{ $labels.reason }} entries of {{ $labels.cache }}"
          description: Answers are right, but the disk may be failing. Run `packwell cache verify`.

      - alert: PackwellEntriesRepacked
        expr: |
          increase(packwell_cache_rebuilt_total{reason="layout"}[30m]) > 0
          or packwell_cache_rebuilt_total{reason="layout"} > 0
            unless last_over_time(packwell_cache_rebuilt_total[1d] offset 30m)
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} found {{ $labels.cache }} packed for another CPU or release"
          description: With a read-only store each replica pays this at every start. Pack it for the target in packwell_build_info.

      - alert: PackwellWeightsRejected
        expr: increase(packwell_cache_rejected_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused weights for {{ $labels.cache }}"
          description: The cache is finalized or full. `packwell inspect` shows where a model differs from the others.

      - alert: PackwellStorageFull
        expr: |
          sum by (job, instance) (
            increase(packwell_requests_total{status="507"}[15m]) > 0
            or packwell_requests_total{status="507"} unless packwell_requests_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} had no room for a change"
          description: Prune or delete, add disk, or raise the cache's max_bytes.

  - name: packwell-serving
    rules:
      - alert: PackwellDown
        # A job of another name is known by what it has exported.
        expr: |
          up{job=~".*packwell.*"} == 0
          or up == 0 and on (job, instance) last_over_time(packwell_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: It is down, or Prometheus lacks its PACKWELL_TOKEN.

      - alert: PackwellInternalErrors
        expr: |
          sum by (job, instance) (
            increase(packwell_requests_total{status="500"}[15m]) > 0
            or packwell_requests_total{status="500"} unless packwell_requests_total offset 15m
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answered with status 500"
          description: Its log has the traceback.

      - alert: PackwellOverloaded
        expr: |
          sum by (job, instance) (rate(packwell_requests_total{method="POST", status="503"}[5m]))
          / sum by (job, instance) (rate(packwell_requests_total{method="POST"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests"
          description: Its queue is full. Add CPUs or replicas.

      - alert: PackwellQueueSlow
        expr: histogram_quantile(0.9, rate(packwell_queue_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the runs on {{ $labels.instance }} wait over half a second for a thread"
          description: Add CPUs or replicas before the queue fills.

  - name: packwell-tenants
    rules:
      - alert: PackwellTenantWaiting
        expr: rate(packwell_inference_queue_seconds_total[5m]) / rate(packwell_inference_seconds_count[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.model }} on {{ $labels.instance }} wait {{ $value | humanizeDuration }} on average"
          description: It asks for more than its share. Give it fewer clients, or add CPUs.

      - alert: PackwellBudgetThrashing
        expr: |
          sum by (job, instance) (rate(packwell_model_evictions_total[5m]))
          / sum by (job, instance) (rate(packwell_inferences_total[5m])) > 0.5
          and on (job, instance) rate(packwell_model_evictions_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most runs on {{ $labels.instance }} evict another model"
          description: The models in use do not fit. Raise --memory-budget, or spread the names over more servers.

      - alert: PackwellRunsUnmerged
        # A long text fills a run alone, so only runs of few tokens count.
        expr: |
          rate(packwell_runs_saved_total[5m]) / rate(packwell_run_requests_count[5m]) < 0.1
          and rate(packwell_run_tokens_sum[5m]) / rate(packwell_run_tokens_count[5m]) < 32
          and rate(packwell_queue_seconds_sum[5m]) / rate(packwell_queue_seconds_count[5m]) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Short texts wait on {{ $labels.instance }}, and hardly any share a run"
          description: Raise --max-batch-tokens, or serve the models as adapters on one base.

  - name: packwell-remote
    rules:
      - alert: PackwellBucketUnreachable
        expr: packwell_remote_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its bucket"
          description: It serves what it holds, takes no changes, and misses revocations. Its log has the cause.

      - alert: PackwellHostBehind
        expr: packwell_remote_behind_seconds > 30 and packwell_remote_reachable == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} behind its bucket"
          description: It may serve replaced models and accept revoked keys. Check its disk and its load.
