"""SB3's algorithms, with acting and updating in compiled code. It uses the engine's public names.

| To read about                            | See                                            |
|------------------------------------------|------------------------------------------------|
| PPO, A2C and MaskablePPO                 | `on_policy`                                    |
| SAC, TD3, DDPG and DQN                   | `off_policy`                                   |
| Checkpoints of `learn`                   | `resuming`                                     |
| The choice between our code and SB3's    | `algorithm`, `routes`                          |
| What is known to be right                | `known`, `versions`                            |
| torch's modules and optimisers as arrays | `tensors`, `modules`, `optimizer`              |
| Sparing the import of torch's compiler   | `dynamo`                                       |
| From an observation to an action         | `features`, `distributions`, `noise`, `latest` |
| Stepping vec envs                        | `vec_envs`                                     |
| The arithmetic, in C and in NumPy        | `kernels`, `threads`                           |

The arrays are views of torch's tensors, so both see every change. Workers import `kernels`,
`features`, `distributions` and `worker_actor`, so those import neither torch nor SB3.
"""
