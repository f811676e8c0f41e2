"""SAC, TD3, DDPG and DQN.

| To read about                    | See                  |
|----------------------------------|----------------------|
| The classes                      | `algorithms`         |
| Their networks, and acting       | `policies`, `actors` |
| A rollout                        | `rollout`            |
| Writing and sampling the buffer  | `replay`             |
| An update, with each one's loss  | `updates`, `passes`  |
"""
