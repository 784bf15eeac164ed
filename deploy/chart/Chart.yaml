apiVersion: v2
name: tilewire
description: Serves a vision-language model with gateway, encoder and decoder tiers that scale apart
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # for the sleep action of preStop
annotations:
  # Tiers of different protocols cannot be mixed, so a change of it starts a new revision.
  tilewire/protocol: "2"
