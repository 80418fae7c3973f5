# Alerts on training runs, for Prometheus's rule_files. docs/dashboards.md says what each one means.
# Jobs must export, or be scraped, at least once a minute. Each rule gives one series for a GPU or a run, however many
# exporters report it.

groups:
  - name: matcha # one group, because each rule reads what the ones above it have just recorded
    rules:
      # Nothing marks the end of a series that was pushed, so a finished job would seem to go on for five minutes.
      - record: gpu:matcha_reporting:present2m
        expr: |
          group by (matcha_run_id, host_name, hw_name, hw_id) (present_over_time(hw_status{matcha_run_id!=""}[2m]))

      # Unlike rate, deriv does not mark down a host that reported for only part of the window.
      - record: gpu:matcha_power_watts:mean5m
        expr: |
          max by (matcha_run_id, host_name, hw_name, hw_id, hw_model) (
            deriv(hw_energy_joules_total{hw_type="gpu", matcha_run_id!=""}[5m]) > 0
            unless resets(hw_energy_joules_total{hw_type="gpu", matcha_run_id!=""}[5m]) > 0
          )
          unless on (matcha_run_id, hw_id) max_over_time(hw_status{hw_state="failed"}[5m]) == 1
          and on (matcha_run_id, hw_id) gpu:matcha_reporting:present2m

      # The Python SDK's own exporter leaves out _ratio.
      - record: gpu:matcha_utilization:max2m
        expr: |
          max by (matcha_run_id, host_name, hw_name, hw_id) (
            max_over_time({__name__=~"hw_gpu_utilization(_ratio)?", matcha_run_id!=""}[2m])
          )

      # Start-up is over at the first step, or else when a GPU draws 40% of its limit. Utilisation would not do: a rank
      # that waits at a barrier shows 100%. The rule reads itself, so a run that hangs stays under way.
      # A restart, in which some series end and others begin, has a start-up of its own. The 7 minutes outlast the 5 for
      # which the dead attempt's power is remembered.
      - record: run:matcha_under_way:latched
        expr: |
          group by (matcha_run_id) (
            increase(matcha_train_step_duration_seconds_count[2m]) > 0
            or gpu:matcha_power_watts:mean5m
              > on (matcha_run_id, hw_id) 0.4 * max by (matcha_run_id, hw_id) (matcha_gpu_power_limit_watts)
            or run:matcha_under_way:latched unless on (matcha_run_id) (
              (present_over_time(hw_status[7m]) unless present_over_time(hw_status[2m]))
              and on (matcha_run_id) (present_over_time(hw_status[2m]) unless present_over_time(hw_status[2m] offset 7m))
            )
          )
          and on (matcha_run_id) gpu:matcha_reporting:present2m

      # The mean rank's, which neither copies of a series nor ranks that share a GPU change.
      - record: run:matcha_step_energy_joules:mean10m
        expr: |
          sum by (matcha_run_id) (increase(matcha_train_step_energy_joules_sum[10m]))
          / sum by (matcha_run_id) (increase(matcha_train_step_energy_joules_count[10m]))
          and on (matcha_run_id) increase(matcha_train_step_energy_joules_count[10m]) >= 5

      - record: run:matcha_step_energy_joules:baseline6h
        expr: |
          sum by (matcha_run_id) (increase(matcha_train_step_energy_joules_sum[6h] offset 30m))
          / sum by (matcha_run_id) (increase(matcha_train_step_energy_joules_count[6h] offset 30m))
          and on (matcha_run_id) increase(matcha_train_step_energy_joules_count[6h] offset 30m) >= 20

      - alert: MatchaStraggler
        expr: |
          (gpu:matcha_power_watts:mean5m unless on (matcha_run_id, hw_id) gpu:matcha_utilization:max2m < 0.05)
          / on (matcha_run_id, hw_model) group_left
          quantile by (matcha_run_id, hw_model) (
            0.5, gpu:matcha_power_watts:mean5m unless on (matcha_run_id, hw_id) gpu:matcha_utilization:max2m < 0.05
          )
          < 0.85
          and on (matcha_run_id) run:matcha_under_way:latched
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host_name }} {{ $labels.hw_name }} is a straggler in run {{ $labels.matcha_run_id }}"
          description: >-
            It draws {{ $value | humanizePercentage }} of the median GPU's power. Look at its clock, its temperature and
            its rank's data loading.

      # A power cap is left out, since it is the normal state of a busy GPU.
      - alert: MatchaThermalThrottling
        expr: |
          max by (matcha_run_id, host_name, hw_name, hw_id) (
            avg_over_time(matcha_gpu_throttled{matcha_reason=~"software_thermal|hardware_thermal"}[5m])
          ) > 0.25
          and gpu:matcha_reporting:present2m
        for: 6m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host_name }} {{ $labels.hw_name }} is too hot in run {{ $labels.matcha_run_id }}"
          description: Heat held its clocks down for {{ $value | humanizePercentage }} of five minutes. Check its cooling.

      # It waits for longer than its window, so that one step with a checkpoint in it cannot set it off.
      - alert: MatchaEnergyPerStepRegressed
        expr: |
          run:matcha_step_energy_joules:mean10m / run:matcha_step_energy_joules:baseline6h - 1 > 0.1
          and on (matcha_run_id) gpu:matcha_reporting:present2m
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Steps take more energy than they did in run {{ $labels.matcha_run_id }}
          description: >-
            A step takes {{ $value | humanizePercentage }} more than earlier in the run. Look for a straggler, slow data
            loading or a larger batch.

      - alert: MatchaGpuIdle
        expr: gpu:matcha_utilization:max2m < 0.05 and on (matcha_run_id) run:matcha_under_way:latched
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.host_name }} {{ $labels.hw_name }} is idle in run {{ $labels.matcha_run_id }}"
          description: The job is alive but has not used this GPU for 15 minutes. It has hung, or holds a GPU too many.

      - alert: MatchaSensorLost
        expr: |
          min by (matcha_run_id, host_name, hw_name, hw_id) (
            last_over_time(hw_status{hw_state="failed", matcha_run_id!=""}[2m])
          ) == 1
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.host_name }} {{ $labels.hw_name }} gives no readings in run {{ $labels.matcha_run_id }}"
          description: The run's energy is incomplete, and the GPU may have failed. Run matcha doctor on that host.
