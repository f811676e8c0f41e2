"""SB3's algorithms, with acting and updating in compiled code. It uses only public names.

| To read about                              | See                                          |
|--------------------------------------------|----------------------------------------------|
| The classes, and their choice of a route   | `algorithms`, `maskable`, `routes`           |
| What is known to be right                  | `known`, `versions`                          |
| torch's modules and optimisers as arrays   | `tensors`, `modules`, `policy`, `optimizer`  |
| From an observation to an action           | `features`, `distributions`, `noise`, `latest` |
| A rollout                                  | `rollout`, `vec_envs`, `idle_threads`        |
| A rollout with the actor in the workers    | `workers`, `worker_actor`                    |
| An update                                  | `update`                                     |
| The arithmetic, in C and in NumPy          | `kernels`                                    |

torch's tensors stay the one truth: the arrays are views of their memory. Workers import `kernels`,
`features`, `distributions` and `worker_actor`, so those import neither torch nor SB3.
"""
