# What GPUs used, by label, for Prometheus's rule_files. docs/dashboards.md has the queries, such as kWh by team:
#
#   sum by (matcha_label_team) (sum_over_time(usage:matcha_energy_joules:added[30d])) / 3.6e6
#
# rate and increase would lose each series' first point, which is all that a short job has. Instead, the first two rules
# note how far each counter has been added up, and the last two add what is new. So a point counts once even if it is
# late, or if Prometheus was down for a while.

groups:
  - name: matcha-usage # one group, because each rule reads what the ones above it have just recorded
    rules:
      # One process's count of one GPU. topk keeps its labels, and one copy if it came by two routes. A point may be an
      # hour late.
      - record: gpu:matcha_energy_joules:counted
        expr: |
          topk by (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) (
            1, max_over_time(hw_energy_joules_total{hw_type="gpu", matcha_run_id!=""}[1h])
          )

      - record: gpu:matcha_time_seconds:counted
        expr: |
          topk by (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) (
            1, max_over_time(matcha_gpu_time_seconds_total[1h])
          )

      # A counter that has not been seen for a day is new and counts whole, unless it is older than that day. Then it
      # may have been counted before, and counts from now on.
      - record: usage:matcha_energy_joules:added
        expr: |
          sum without (matcha_run_id, matcha_attempt, matcha_start_time, hw_id, hw_name, job, instance) (
            (
              gpu:matcha_energy_joules:counted
              - on (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) group_left ()
              max by (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) (
                max_over_time(gpu:matcha_energy_joules:counted[1d] offset 1ms)
              )
              or on (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) (
                gpu:matcha_energy_joules:counted
                unless on (matcha_run_id, matcha_attempt, matcha_start_time, hw_id)
                gpu:matcha_time_seconds:counted > 86400
              )
            ) > 0
          )

      - record: usage:matcha_gpu_seconds:added
        expr: |
          sum without (matcha_run_id, matcha_attempt, matcha_start_time, hw_id, hw_name, job, instance) (
            (
              gpu:matcha_time_seconds:counted
              - on (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) group_left ()
              max by (matcha_run_id, matcha_attempt, matcha_start_time, hw_id) (
                max_over_time(gpu:matcha_time_seconds:counted[1d] offset 1ms)
              )
              or on (matcha_run_id, matcha_attempt, matcha_start_time, hw_id)
              gpu:matcha_time_seconds:counted <= 86400
            ) > 0
          )
