# The dashboard. $pods selects the release's pods, and each query stands under its legend.
- title: Requests
  unit: reqps
  queries:
    "{{outcome}}": sum by (outcome) (rate(tilewire_requests_total{$pods}[$__rate_interval])) > 0
- title: First token
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5,
      sum by (le) (rate(tilewire_first_token_seconds_bucket{$pods}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99,
      sum by (le) (rate(tilewire_first_token_seconds_bucket{$pods}[$__rate_interval])))
- title: Between tokens
  unit: s
  queries:
    p50: >-
      histogram_quantile(0.5,
      sum by (le) (rate(tilewire_inter_token_seconds_bucket{$pods}[$__rate_interval])))
    p99: >-
      histogram_quantile(0.99,
      sum by (le) (rate(tilewire_inter_token_seconds_bucket{$pods}[$__rate_interval])))
- title: Tiles that wait for encoders
  unit: short
  queries:
    "{{pod}}": tilewire_encoder_queued_tiles{$pods}
- title: Prompt tokens that wait
  unit: short
  queries:
    for decoders: >-
      sum(tilewire_decoder_queued_tokens{$pods})
      - sum(tilewire_decoder_tokens_waiting_for_tiles{$pods})
    for encoders: sum(tilewire_decoder_tokens_waiting_for_tiles{$pods})
- title: KV cache in use
  unit: percentunit
  queries:
    "{{pod}}": tilewire_decoder_kv_usage_ratio{$pods}
- title: Tokens
  unit: cps
  queries:
    prompt: sum(rate(tilewire_prompt_tokens_total{$pods}[$__rate_interval]))
    from the prefix cache: sum(rate(tilewire_cached_tokens_total{$pods}[$__rate_interval]))
    generated: sum(rate(tilewire_completion_tokens_total{$pods}[$__rate_interval]))
- title: Tiles, by where they came from
  unit: cps
  queries:
    "{{source}}": sum by (source) (rate(tilewire_encoder_tiles_total{$pods}[$__rate_interval]))
- title: Mean time in each stage
  unit: s
  queries:
    "{{stage}}": >-
      sum by (stage) (rate(tilewire_stage_seconds_sum{$pods}[$__rate_interval]))
      / sum by (stage) (rate(tilewire_stage_seconds_count{$pods}[$__rate_interval]))
- title: Replicas
  unit: short
  queries:
    "{{tier}} {{state}}": max by (tier, state) (tilewire_replicas{$pods}) > 0
    gateway: count(tilewire_gateway_requests{$pods})
- title: Disturbances
  unit: cps
  queries:
    "{{tier}} failovers": sum by (tier) (rate(tilewire_failovers_total{$pods}[$__rate_interval]))
    preemptions: sum(rate(tilewire_decoder_preemptions_total{$pods}[$__rate_interval]))
    mismatches: sum(rate(tilewire_mismatches_total{$pods}[$__rate_interval]))
- title: Cores in use by each serving process
  unit: short
  queries:
    "{{pod}}": rate(process_cpu_seconds_total{$pods}[$__rate_interval])
