apiVersion: v2
name: gpushare
description: Lets many pods run inference on one NVIDIA GPU at the same time, through CUDA MPS.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [gpu, nvidia, mps, inference, device-plugin]
annotations:
  artifacthub.io/license: Apache-2.0
