# $pods selects the release's pods, and $slow is monitoring.slowFirstTokenSeconds.
TilewireNoGateway:
  severity: critical
  for: 5m
  expr: absent(tilewire_gateway_requests{$pods})
  summary: Prometheus reaches no gateway. Check its pods, and networkPolicy.scrapers.
TilewireTierDown:
  severity: critical
  for: 5m
  expr: max by (tier) (tilewire_replicas{$pods,state="ready"}) == 0
  summary: No {{ $labels.tier }} is ready. `tilewire status` says why.
TilewireWrongReplica:
  severity: warning
  for: 5m
  expr: max by (tier) (tilewire_replicas{$pods,state="mismatched"}) > 0
  summary: A {{ $labels.tier }} has other weights and gets no traffic. Pin model.revision.
TilewireMismatch:
  severity: critical
  for: 0m
  expr: sum(increase(tilewire_mismatches_total{$pods}[10m])) > 0
  summary: Tiers disagreed on a request's embeddings, and it failed. Check that all run one version.
TilewireErrors:
  severity: critical
  for: 5m
  expr: >-
    sum(rate(tilewire_requests_total{$pods,outcome=~"unavailable|timeout|non_finite|internal"}[5m]))
    / sum(rate(tilewire_requests_total{$pods}[5m])) > 0.01
  summary: Over 1% of requests fail through no fault of theirs. The gateways' logs give the reasons.
TilewireOverloaded:
  severity: warning
  for: 15m
  expr: >-
    sum(rate(tilewire_requests_total{$pods,outcome="overloaded"}[5m]))
    / sum(rate(tilewire_requests_total{$pods}[5m])) > 0.05
  summary: Over 5% of requests are refused as too many. Add replicas to the tier with the backlog.
TilewireSlowFirstToken:
  severity: warning
  for: 15m
  expr: >-
    histogram_quantile(0.9, sum by (le) (rate(tilewire_first_token_seconds_bucket{$pods}[5m])))
    > $slow
  summary: A tenth of requests wait over $slow s for a token. See the time in each stage.
TilewireFailovers:
  severity: warning
  for: 30m
  expr: sum by (tier) (rate(tilewire_failovers_total{$pods}[10m])) > 0
  summary: Work keeps moving off {{ $labels.tier }}s that died or stalled. See their last logs.
