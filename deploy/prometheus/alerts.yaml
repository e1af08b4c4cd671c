# For a scrape job named whicharm. docs/operations/monitoring.md says what to do about each.
groups:
  - name: whicharm
    rules:
      - alert: WhicharmDown
        expr: up{job="whicharm"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A node does not answer scrapes."}
      - alert: WhicharmRedisNotReady
        expr: min by (job) (whicharm_redis_ready) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis cannot count decisions."}
      - alert: WhicharmFallingBack
        expr: sum by (job) (rate(whicharm_fallbacks_total[5m])) / sum by (job) (rate(whicharm_decisions_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of decisions are fallbacks."}
      - alert: WhicharmRewardsUnavailable
        expr: sum by (job) (rate(whicharm_rewards_total{status="unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Rewards get 503, and are lost unless callers retry."}
      - alert: WhicharmDatabaseDown
        expr: min by (job) (whicharm_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "SQL does not answer, so events pile up in Redis."}
      - alert: WhicharmWriterBehind
        expr: max by (job) (whicharm_writer_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Events wait over a minute to reach SQL."}
      - alert: WhicharmEventsSetAside
        expr: max by (job) (whicharm_set_aside) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The table set_aside holds events that SQL refused."}
      - alert: WhicharmJobFailing
        expr: max by (job, job_name) (whicharm_failing_jobs) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A job fails for an experiment; `whicharm check` names it."}
      - alert: WhicharmWebhooksFailing
        expr: max by (job) (whicharm_webhooks_failing_seconds) > 600
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A webhook has gone undelivered for ten minutes; the writer's log says why."}
      - alert: WhicharmErrors
        expr: sum by (job) (rate(whicharm_requests_total{status="500"}[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Requests fail with status 500."}
      - alert: WhicharmSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(whicharm_request_seconds_bucket{route="/choose"}[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of /choose calls take more than 100 ms."}
