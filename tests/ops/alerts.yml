# Cases for `promtool test rules`. Each server shows one fault, and "healthy" none.
rule_files: [../../docker/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="packwell", instance="healthy"}', values: 1x90}
      - {series: 'up{job="other", instance="not-ours"}', values: 0x90}
      - {series: 'packwell_registered{instance="healthy", state="failed"}', values: 0x90}
      - {series: 'packwell_cache_rebuilt_total{instance="healthy", reason="damaged"}', values: 0x90}
      - {series: 'packwell_cache_rejected_total{instance="healthy"}', values: 7x90}
      - {series: 'packwell_requests_total{instance="healthy", method="POST", status="200"}', values: 0+600x90}
      - {series: 'packwell_requests_total{instance="healthy", method="GET", status="503"}', values: 0+60x90}
      - {series: 'packwell_inferences_total{instance="healthy"}', values: 0+6000x90}
      - {series: 'packwell_model_evictions_total{instance="healthy"}', values: 0+600x90}
      - {series: 'packwell_inference_seconds_count{instance="healthy"}', values: 0+6000x90}
      - {series: 'packwell_inference_queue_seconds_total{instance="healthy"}', values: 0+60x90}
      - {series: 'packwell_remote_reachable{instance="healthy"}', values: 1x90}
      - {series: 'packwell_remote_behind_seconds{instance="healthy"}', values: 1x90}
      # Its texts wait and run alone, but each is long enough to fill a run.
      - {series: 'packwell_runs_saved_total{instance="long"}', values: 0x90}
      - {series: 'packwell_run_requests_count{instance="long"}', values: 0+60x90}
      - {series: 'packwell_run_tokens_count{instance="long"}', values: 0+60x90}
      - {series: 'packwell_run_tokens_sum{instance="long"}', values: 0+30000x90}
      - {series: 'packwell_queue_seconds_count{instance="long"}', values: 0+60x90}
      - {series: 'packwell_queue_seconds_sum{instance="long"}', values: 0+30x90}

      - {series: 'up{job="packwell", instance="down"}', values: 0x20 1x70}
      - {series: 'up{job="kubernetes-pods", instance="renamed"}', values: 1x5 0x15 1x70}
      - {series: 'packwell_build_info{job="kubernetes-pods", instance="renamed"}', values: 1x5 stale}
      - {series: 'packwell_registered{instance="broken", state="failed"}', values: 1x20 0x70}
      - {series: 'packwell_cache_rebuilt_total{instance="rotting", reason="damaged"}', values: 0x10 2x80}
      # Its rebuilds were over before its first scrape.
      - {series: 'packwell_cache_rebuilt_total{instance="foreign", reason="layout"}', values: 54x90}
      - {series: 'packwell_cache_rejected_total{instance="final"}', values: 0x10 1x80}
      - {series: 'packwell_requests_total{instance="full", status="507"}', values: _x10 1x80}
      - {series: 'packwell_requests_total{instance="faulty", status="500"}', values: _x10 1x80}
      - {series: 'packwell_requests_total{instance="busy", method="POST", status="200"}', values: 0+600x90}
      - {series: 'packwell_requests_total{instance="busy", method="POST", status="503"}', values: 0+60x20 1200x70}
      - {series: 'packwell_queue_seconds_bucket{instance="busy", le="0.5"}', values: 0x20 0+60x70}
      - {series: 'packwell_queue_seconds_bucket{instance="busy", le="1.0"}', values: 0+60x90}
      - {series: 'packwell_queue_seconds_bucket{instance="busy", le="+Inf"}', values: 0+60x90}
      - {series: 'packwell_inference_seconds_count{instance="busy", model="greedy"}', values: 0+60x90}
      - {series: 'packwell_inference_queue_seconds_total{instance="busy", model="greedy"}', values: 0+120x20 2400x70}
      - {series: 'packwell_inferences_total{instance="cramped"}', values: 0+600x90}
      - {series: 'packwell_model_evictions_total{instance="cramped"}', values: 0+500x20 10000x70}
      - {series: 'packwell_remote_reachable{instance="cut-off"}', values: 0x20 1x70}
      - {series: 'packwell_remote_behind_seconds{instance="cut-off"}', values: 0+60x20 1x70}
      - {series: 'packwell_remote_reachable{instance="lagging"}', values: 1x90}
      - {series: 'packwell_remote_behind_seconds{instance="lagging"}', values: 45x20 1x70}
      - {series: 'packwell_runs_saved_total{instance="alone"}', values: 0x20 0+600x70}
      - {series: 'packwell_run_requests_count{instance="alone"}', values: 0+600x90}
      - {series: 'packwell_run_tokens_count{instance="alone"}', values: 0+600x90}
      - {series: 'packwell_run_tokens_sum{instance="alone"}', values: 0+6000x90}
      - {series: 'packwell_queue_seconds_count{instance="alone"}', values: 0+600x90}
      - {series: 'packwell_queue_seconds_sum{instance="alone"}', values: 0+120x90}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="PackwellDown", instance="down"}', value: 1}
          - {labels: '{alertname="PackwellDown", instance="renamed"}', value: 1}
          - {labels: '{alertname="PackwellRestoreFailed", instance="broken"}', value: 1}
          - {labels: '{alertname="PackwellEntriesDamaged", instance="rotting"}', value: 1}
          - {labels: '{alertname="PackwellEntriesRepacked", instance="foreign"}', value: 1}
          - {labels: '{alertname="PackwellWeightsRejected", instance="final"}', value: 1}
          - {labels: '{alertname="PackwellStorageFull", instance="full"}', value: 1}
          - {labels: '{alertname="PackwellInternalErrors", instance="faulty"}', value: 1}
          - {labels: '{alertname="PackwellOverloaded", instance="busy"}', value: 1}
          - {labels: '{alertname="PackwellQueueSlow", instance="busy"}', value: 1}
          - {labels: '{alertname="PackwellTenantWaiting", instance="busy"}', value: 1}
          - {labels: '{alertname="PackwellBudgetThrashing", instance="cramped"}', value: 1}
          - {labels: '{alertname="PackwellRunsUnmerged", instance="alone"}', value: 1}
          - {labels: '{alertname="PackwellBucketUnreachable", instance="cut-off"}', value: 1}
          - {labels: '{alertname="PackwellHostBehind", instance="lagging"}', value: 1}
      - expr: ALERTS
        eval_time: 80m
        exp_samples: []
