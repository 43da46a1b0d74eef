# Prometheus alert rules for nodes that set metrics_listen. They expect the scrape job "connectguard".
groups:
  - name: connectguard
    rules:
      - alert: ConnectguardGateDown
        expr: connectguard_gate_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No daemon serves the {{ $labels.gate }} gate on {{ $labels.instance }}"
          description: Nomad cannot reach what is behind it. Nomad's log says why the daemon does not start.
      - alert: ConnectguardPluginDown
        expr: up{job="connectguard"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The plugin on {{ $labels.instance }} does not answer"
          description: Nomad is stopped, or the plugin hangs. Meanwhile nothing would replace a daemon that dies.
      - alert: ConnectguardDaemonRestarting
        expr: increase(connectguard_daemon_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} keeps ending"
          description: See daemon.log in state_dir.
      - alert: ConnectguardUpstreamDown
        expr: connectguard_upstream_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gate }} does not answer on {{ $labels.instance }}"
          description: Check that service on the node.
      - alert: ConnectguardNodeFinding
        expr: connectguard_node_finding == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} on {{ $labels.instance }}"
          description: "`nomad node status -verbose` has the cause and the fix, in the connectguard driver's health."
      - alert: ConnectguardRefusedTask
        expr: increase(connectguard_decisions_total{action="refuse"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a task for {{ $labels.rule }}"
          description: The task's last event has the cause and the fix.
      - alert: ConnectguardDeadSidecar
        expr: increase(connectguard_decisions_total{action="warn",rule=~"envoy-too-old|loopback-address|unroutable-address"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A task on {{ $labels.instance }} runs despite {{ $labels.rule }}"
          description: "`connectguard doctor` names it."
