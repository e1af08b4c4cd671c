# promtool test rules alerts.test.yaml. All is well for 20 minutes, and then the fault begins.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="whicharm"}', values: 1x19 0x20}
    alert_rule_test:
      - {alertname: WhicharmDown, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmDown
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: critical}
            exp_annotations: {summary: "A node does not answer scrapes."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_redis_ready{job="whicharm"}', values: 1x19 0x20}
    alert_rule_test:
      - {alertname: WhicharmRedisNotReady, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmRedisNotReady
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: critical}
            exp_annotations: {summary: "Redis cannot count decisions."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_fallbacks_total{job="whicharm"}', values: 0x19 0+5x20}
      - {series: 'whicharm_decisions_total{job="whicharm"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: WhicharmFallingBack, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmFallingBack
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: critical}
            exp_annotations: {summary: "Over 1% of decisions are fallbacks."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_rewards_total{job="whicharm",status="unavailable"}', values: 0x19 0+5x20}
    alert_rule_test:
      - {alertname: WhicharmRewardsUnavailable, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmRewardsUnavailable
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "Rewards get 503, and are lost unless callers retry."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_database_up{job="whicharm"}', values: 1x19 0x20}
    alert_rule_test:
      - {alertname: WhicharmDatabaseDown, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmDatabaseDown
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: critical}
            exp_annotations: {summary: "SQL does not answer, so events pile up in Redis."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_writer_lag_seconds{job="whicharm"}', values: 1x19 60+60x20}
    alert_rule_test:
      - {alertname: WhicharmWriterBehind, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmWriterBehind
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "Events wait over a minute to reach SQL."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_set_aside{job="whicharm"}', values: 0x19 1x20}
    alert_rule_test:
      - {alertname: WhicharmEventsSetAside, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmEventsSetAside
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "The table set_aside holds events that SQL refused."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_requests_total{job="whicharm",status="500"}', values: 0x19 0+1x20}
      - {series: 'whicharm_requests_total{job="whicharm",status="503"}', values: 0+9x40}
    alert_rule_test:
      - {alertname: WhicharmErrors, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmErrors
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "Requests fail with status 500."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_request_seconds_bucket{job="whicharm",route="/choose",le="0.1"}', values: 0+100x19 1950+50x20}
      - {series: 'whicharm_request_seconds_bucket{job="whicharm",route="/choose",le="0.25"}', values: 0+100x40}
      - {series: 'whicharm_request_seconds_bucket{job="whicharm",route="/choose",le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: WhicharmSlow, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmSlow
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "Over 1% of /choose calls take more than 100 ms."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_failing_jobs{job="whicharm",job_name="judge"}', values: 0x19 1x20}
    alert_rule_test:
      - {alertname: WhicharmJobFailing, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmJobFailing
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, job_name: judge, severity: warning}
            exp_annotations: {summary: "A job fails for an experiment; `whicharm check` names it."}
  - interval: 1m
    input_series:
      - {series: 'whicharm_webhooks_failing_seconds{job="whicharm"}', values: 0x10 0+60x30}
    alert_rule_test:
      - {alertname: WhicharmWebhooksFailing, eval_time: 19m, exp_alerts: []}
      - alertname: WhicharmWebhooksFailing
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: whicharm, severity: warning}
            exp_annotations: {summary: "A webhook has gone undelivered for ten minutes; the writer's log says why."}
