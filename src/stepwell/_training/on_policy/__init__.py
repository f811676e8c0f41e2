"""PPO, A2C and MaskablePPO.

| To read about                           | See                       |
|-----------------------------------------|---------------------------|
| The classes                             | `algorithms`, `maskable`  |
| Acting                                  | `policy`                  |
| A rollout                               | `rollout`                 |
| A rollout with the actor in the workers | `workers`, `worker_actor` |
| An update                               | `update`                  |
"""
