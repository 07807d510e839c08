apiVersion: v2
name: forebay
description: A data-loading service that keeps accelerators fed
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
