import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback


class Market(gym.Env):
    observation_space = gym.spaces.Box(-10, 10, (3,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.prices = 10 + np.sin(np.arange(400) / 7)
        self.volumes = 5 + np.cos(np.arange(400) / 3)
        self.prices[60] = 0  # a missing quote
        self.day = 5

    def observe(self):
        window = self.volumes[self.day - 4 : self.day]
        surprise = (window[-1] - window.mean()) / window.std()
        return np.array([self.prices[self.day] / 10, self.volumes[self.day] / 5, surprise], np.float32)

    def reset(self, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.day += 1
        reward = action[0] * np.log(self.prices[self.day] / self.prices[self.day - 1])
        return self.observe(), float(reward), False, self.day % 50 == 0, {}


class Losses(BaseCallback):
    def _on_step(self):
        if self.n_calls % 32 == 0 and "train/critic_loss" in self.logger.name_to_value:
            print(f"step {self.n_calls // 32} loss {self.logger.name_to_value['train/critic_loss']:.6f}")
        return True


agent = SAC(
    "MlpPolicy",
    Market(),
    learning_starts=20,
    batch_size=8,
    train_freq=4,
    buffer_size=500,
    seed=0,
    policy_kwargs={"net_arch": [16]},
    device="cpu",
)
agent.learn(192, callback=Losses())
