"""The scores of a random policy and of a human tester on the 57 Atari games of the DQN papers.

The values are DeepMind's, as listed in its dqn_zoo (github.com/google-deepmind/dqn_zoo, atari_data.py), and were
measured with no-op starts and HUMAN_PROTOCOL. Run as a script, this prints the games' env ids: all 57, or with the
argument atari100k the 26 of that benchmark.
"""

import re
from typing import Literal

import tyro

HUMAN_PROTOCOL = {"sticky_actions": 0, "max_frames": 108_000}
RANDOM_AND_HUMAN = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742.0),
    "Asterix": (210.0, 8503.3),
    "Asteroids": (719.1, 47388.7),
    "Atlantis": (12850.0, 29028.1),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360.0, 37187.5),
    "BeamRider": (363.9, 16926.5),
    "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7),
    "Boxing": (0.1, 12.1),
    "Breakout": (1.7, 30.5),
    "Centipede": (2090.9, 12017.0),
    "ChopperCommand": (811.0, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971.0),
    "DoubleDunk": (-18.6, -16.4),
    "Enduro": (0.0, 860.5),
    "FishingDerby": (-91.7, -38.7),
    "Freeway": (0.0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Gravitar": (173.0, 3351.4),
    "Hero": (1027.0, 30826.4),
    "IceHockey": (-11.2, 0.9),
    "Jamesbond": (29.0, 302.8),
    "Kangaroo": (52.0, 3035.0),
    "Krull": (1598.0, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MontezumaRevenge": (0.0, 4753.3),
    "MsPacman": (307.3, 6951.6),
    "NameThisGame": (2292.3, 8049.0),
    "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7),
    "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455.0),
    "Riverraid": (1338.5, 17118.0),
    "RoadRunner": (11.5, 7845.0),
    "Robotank": (2.2, 11.9),
    "Seaquest": (68.4, 42054.7),
    "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7),
    "SpaceInvaders": (148.0, 1668.7),
    "StarGunner": (664.0, 10250.0),
    "Surround": (-10.0, 6.5),
    "Tennis": (-23.8, -8.3),
    "TimePilot": (3568.0, 5229.2),
    "Tutankham": (11.4, 167.6),
    "UpNDown": (533.4, 11693.2),
    "Venture": (0.0, 1187.5),
    "VideoPinball": (16256.9, 17667.9),
    "WizardOfWor": (563.5, 4756.5),
    "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}
ENV_IDS = ["ALE/Surround-v5" if game == "Surround" else f"{game}NoFrameskip-v4" for game in RANDOM_AND_HUMAN]
ATARI_100K = [  # the games of Kaiser et al. (2020)
    *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand"),
    *("CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull"),
    *("KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown"),
]
SUITES = {"atari57": ENV_IDS, "atari100k": [f"{game}NoFrameskip-v4" for game in ATARI_100K]}


def parse_atari_id(env_id: str) -> tuple[str, int] | None:
    """Return the game and the version of an ALE id, and None for any other id."""
    match = re.fullmatch(r"(?:ale_py:)?(ALE/)?(\w+?)(NoFrameskip)?-v([045])", env_id)
    return (match[2], int(match[4])) if match and (match[1] or match[3] or match[2] in RANDOM_AND_HUMAN) else None


def get_env_name(env_id: str) -> str:
    """All ids of one Atari game have the game's name. Any other env is named by its id."""
    return parsed[0] if (parsed := parse_atari_id(env_id)) else env_id


def get_default_sticky_probability(env_id: str) -> float | None:
    """Return None if `env_id` is not an ALE id."""
    if parsed := parse_atari_id(env_id):
        return 0.0 if parsed[1] == 4 else 0.25
    return None


def main(suite: tyro.conf.Positional[Literal["atari57", "atari100k"]] = "atari57") -> None:
    print(*SUITES[suite])


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
