# Values for the prometheus-adapter chart, which serve the metric that autoscaling.mode=external reads.
rules:
  external:
    - seriesQuery: forebay_desired_workers{namespace!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
      # The HPA adds up the series that it gets, and there are two while a dispatcher is replaced.
      metricsQuery: max(<<.Series>>{<<.LabelMatchers>>})
