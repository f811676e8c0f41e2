"""`learn(..., checkpoint=folder)`: the same call starts a run and goes on with it.

| To read about                                     | See            |
|---------------------------------------------------|----------------|
| When a run is saved, and how it goes on           | `run`          |
| The folder, its lock and its atomic replacement   | `folder`       |
| The file of a replay buffer                       | `replay_file`  |
| What is kept of the model and the callbacks       | `attributes`   |
| What is kept of environments, generators and logs | `surroundings` |
"""
