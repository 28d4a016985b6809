"""Two-network PPO for any number of ranks. Start reading at `ppo.train`.

Importing this package registers the course's own environments with gymnasium.
"""

import gymnasium as gym

gym.register("course_lib/Forager-v0", entry_point="course_lib.rl.tasks:Forager", max_episode_steps=50)
gym.register("course_lib/Catch-v0", entry_point="course_lib.rl.tasks:Catch")
