apiVersion: v2
name: opserve
description: An inference server for ONNX models that needs no configuration and shows which op is slow
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
