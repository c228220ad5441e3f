"""From a CSV log to an ONNX policy, with no real step in training.

Needs the `export` extra and onnxruntime. Writes log.csv, offline/ and policy.onnx here.
"""

import csv
import subprocess
import sys

import gymnasium as gym
import onnxruntime

from rllib_mbmpo import Trainer

env = gym.make("Pendulum-v1")

# Stands in for your plant's log: 2,000 steps of random torque.
with open("log.csv", "w", newline="") as file:
    log = csv.writer(file)
    log.writerow(["episode", "obs_0", "obs_1", "obs_2", "action_0", "reward"])
    env.action_space.seed(0)
    for episode in range(10):
        obs, _ = env.reset(seed=episode)
        for _ in range(200):
            action = env.action_space.sample()
            next_obs, reward, *_ = env.step(action)
            log.writerow([episode, *obs, *action, reward])
            obs = next_obs
        log.writerow([episode, *obs, "", ""])  # The final observation.

trainer = Trainer("Pendulum-v1", initial_data="log.csv", max_real_steps=0, seed=0)
for _ in range(3):
    print("Imagined return:", round(trainer.train()["imagination"]["episode_return_mean"]))
trainer.save("offline")
export = ["export", "offline", "-o", "policy.onnx"]
subprocess.run([sys.executable, "-m", "rllib_mbmpo", *export], check=True)

# From here on, only NumPy and onnxruntime are needed.
session = onnxruntime.InferenceSession("policy.onnx")
obs, total = env.reset(seed=1000)[0], 0.0
for _ in range(200):
    (actions,) = session.run(None, {"obs": obs[None]})
    obs, reward, *_ = env.step(actions[0])
    total += reward
print("Real return:", round(total))
