"""A reference model of the replay buffer: plain lists of every step that was added."""

from dataclasses import dataclass

import numpy as np

from dqn_replay import Episode, ReplayBuffer, Sequences

EXTRAS = {"mask": ((3,), "bool"), "log_prob": ((), "float32"), "count": ((2, 1), "int64"), "tag": ((), "uint8")}


@dataclass
class Entry:
    """One env's part of one add."""

    action: np.ndarray
    reward: np.ndarray
    terminated: bool
    first: bool
    stack: np.ndarray  # what the action led to
    extras: dict
    next_state: tuple  # the stack and the extras that the next action is taken from
    ends_episode: bool = False
    starts_stack: bool = False


class CheckedBuffer:
    """Forwards each add to a ReplayBuffer, and derives that buffer's expected contents from the definitions."""

    def __init__(self, capacity, frame_shape, **options):
        self.replay = ReplayBuffer(capacity, frame_shape, seed=0, **options)
        self.envs = [[] for _ in range(self.replay.num_envs)]
        self.zeros = np.zeros((self.replay.stack, *frame_shape), self.replay.dtype)

    def add(self, frames, actions, rewards, terminated, first, **options):
        self.replay.add(frames, actions, rewards, terminated, first, **options)
        for env, entries in enumerate(self.envs):
            extras = {name: values[env] for name, values in options.get("extras", {}).items()}
            final = options["final_frames"][env] if "final_frames" in options else None
            start = push_frame(self.zeros if first[env] else entries[-1].next_state[0], frames[env])
            entry = Entry(actions[env], rewards[env], terminated[env], first[env], start, extras, (start, extras))
            entry.starts_stack = first[env]
            if final is not None:
                entry.first = False
                entry.ends_episode = True
                entry.stack = push_frame(entries[-1].next_state[0], final)
                entry.extras = extras | {name: values[env] for name, values in options.get("final_extras", {}).items()}
            entries.append(entry)

    def add_transitions(self, obs, actions, rewards, next_obs, terminated, truncated):
        self.replay.add_transitions(obs, actions, rewards, next_obs, terminated, truncated)
        for env, entries in enumerate(self.envs):
            before, after = obs[env].copy(), next_obs[env].copy()
            if not entries:
                entries.append(Entry(None, None, False, True, before, {}, (before, {}), starts_stack=True))
            if not np.array_equal(entries[-1].next_state[0], before):
                entries[-1].next_state = before, {}
                entries[-1].ends_episode = entries[-1].starts_stack = True
            entry = Entry(actions[env], rewards[env], terminated[env], False, after, {}, (after, {}), truncated[env])
            entry.starts_stack = not np.array_equal(before[1:], after[:-1])
            entries.append(entry)

    def add_episode(self, episode):
        self.replay.add_episode(episode)
        stack = self.zeros
        for t, frame in enumerate(episode.frames):
            stack = push_frame(stack, frame)
            extras = {name: values[t] for name, values in episode.extras.items()}
            step = episode.actions[t - 1], episode.rewards[t - 1], episode.terminated[t - 1]
            entry = Entry(*step, t == 0, stack, extras, (stack, extras), t == len(episode.actions), t == 0)
            self.envs[0].append(entry)

    @property
    def oldest_step(self):
        return max(len(self.envs[0]) - self.replay.capacity // self.replay.num_envs, 0)

    def find_windows(self):
        """id -> (the entry before the transition, the entries of its window), for each sampleable transition."""
        replay, windows = self.replay, {}
        for env, entries in enumerate(self.envs):
            for t in range(self.oldest_step, len(entries)):
                if entries[t].first:
                    continue
                start = next(u for u in reversed(range(t)) if entries[u].starts_stack)
                last = self.find_window_end(t, entries)
                if last is not None and max(start, t - replay.stack) >= self.oldest_step:
                    windows[t * replay.num_envs + env] = entries[t - 1], entries[t : last + 1]
        return dict(sorted(windows.items()))

    def find_window_end(self, t, entries):
        for u in range(t, len(entries)):
            if entries[u].first:
                return u - 1
            if entries[u].terminated or entries[u].ends_episode or u - t + 1 == self.replay.n_step:
                return u
        return None

    def check(self, sequences=False, n_step=None, gamma=None):
        """With equal priorities, a stratified batch of three times the transitions contains each of them."""
        options = {"sequences": sequences, "n_step": n_step, "gamma": gamma}
        n_step = n_step or self.replay.n_step
        gamma = self.replay.gamma if gamma is None else gamma
        windows = {i: (before, window[:n_step]) for i, (before, window) in self.find_windows().items()}
        assert len(self.replay) == len(windows)
        assert self.replay.ids().tolist() == list(windows)
        if not windows:
            return
        batch = self.replay.sample(len(windows) * (3 if self.replay.alpha else 30), **options)
        assert set(batch.ids.tolist()) == set(windows)
        fields = stack_fields(compute_transition(*window, n_step, gamma) for window in windows.values())
        expected = [field[np.searchsorted(list(windows), batch.ids)] for field in fields]
        expected[2:] = [field if sequences else field[:, 0] for field in expected[2:]]
        assert are_batches_equal(batch[:3], expected[:3])
        for actual, expected_field in zip(batch[3:6], expected[3:], strict=True):
            assert actual.shape == expected_field.shape
            assert abs(actual - expected_field).max() < 1e-5
        assert are_batches_equal(self.replay.get(batch.ids, **options), batch)

        extras = self.replay.get_extras(list(windows), n_step=options["n_step"])
        assert list(extras) == list(self.replay.extras)
        for name, actual in extras.items():
            sources = [(before.next_state[1], steps[0].extras, steps[-1].extras) for before, steps in windows.values()]
            assert np.array_equal(np.stack(actual, 1), [[values[name] for values in source] for source in sources])
            assert actual.at_obs.dtype == self.replay.extras[name][1]

    def find_episode_steps(self, transition_id):
        """The entry before a transition, the entries from it to its episode's last one, and whether it has ended."""
        start, env = divmod(transition_id, self.replay.num_envs)
        entries = self.envs[env]
        ends = (t for t in range(start + 1, len(entries)) if entries[t].first or entries[t - 1].ends_episode)
        end = next(ends, len(entries))
        return entries[start - 1], entries[start:end], end < len(entries) or entries[-1].ends_episode

    def compute_padded_sequence(self, transition_id, length, burn_in, sampleable_ids):
        """Starts at the earliest sampleable transition within `burn_in` steps whose episode has `transition_id`."""
        for distance in range(burn_in, -1, -1):
            first_id = transition_id - distance * self.replay.num_envs
            if first_id not in sampleable_ids:
                continue

            before, entries, _ = self.find_episode_steps(first_id)
            if distance < len(entries):
                fields = compute_sequence(before, entries, distance + length)
                return [[np.zeros_like(field[0])] * (burn_in - distance) + list(field) for field in fields]
        raise AssertionError(f"transition {transition_id} is not sampleable")

    def check_sequences(self, length, burn_in):
        ids = list(self.find_windows())
        if not ids:
            return

        expected = stack_fields(self.compute_padded_sequence(i, length, burn_in, ids) for i in ids)
        sequences = self.replay.get_sequences(ids, length, burn_in=burn_in)
        assert are_batches_equal(sequences, expected)

        out = Sequences(*map(np.ones_like, sequences))  # the padding must overwrite these
        self.replay.get_sequences(ids, length, burn_in=burn_in, out=out)
        assert are_batches_equal(out, expected)

    def check_episodes(self):
        num_envs = self.replay.num_envs
        unassigned_ids = [
            t * num_envs + env
            for t in range(self.oldest_step + 1, len(self.envs[0]))
            for env in range(num_envs)
            if not self.envs[env][t].first
        ]
        for episode in self.replay.iterate_episodes():
            first_id = unassigned_ids[0]
            before, entries, has_ended = self.find_episode_steps(first_id)
            assert are_episodes_equal(episode, compute_episode(before, entries, has_ended))
            for step in range(len(entries)):
                unassigned_ids.remove(first_id + step * num_envs)
        assert not unassigned_ids


def compute_transition(before, window, n_step, gamma):
    """obs, next_obs, and by step: actions, returns, discounts, weights."""
    steps = [(0 * window[0].action, 0 * window[0].reward, 0, 0)] * n_step
    for s, entry in enumerate(window):
        value = sum(gamma**k * later.reward for k, later in enumerate(window[s:]))
        steps[s] = entry.action, value, 0 if window[-1].terminated else gamma ** (len(window) - s), 1
    return before.next_state[0], window[-1].stack, *zip(*steps, strict=True)


def compute_sequence(before, entries, length):
    steps = [(entry.stack, entry.action, np.float32(entry.reward), entry.terminated, True) for entry in entries]
    padding = [tuple(map(np.zeros_like, steps[0]))] * length
    stacks, *fields = zip(*(steps + padding)[:length], strict=True)
    return [before.next_state[0], *stacks], *fields


def compute_episode(before, entries, has_ended):
    first_stack, first_extras = before.next_state
    return Episode(
        frames=[first_stack[-1], *(entry.stack[-1] for entry in entries)],
        actions=[entry.action for entry in entries],
        rewards=np.float32([entry.reward for entry in entries]),
        terminated=[entry.terminated for entry in entries],
        truncated=[False] * (len(entries) - 1) + [has_ended and not entries[-1].terminated],
        complete=has_ended and (before.first or before.ends_episode),
        extras={name: [value, *(entry.extras[name] for entry in entries)] for name, value in first_extras.items()},
    )


def stack_fields(records):
    return [np.array(field) for field in zip(*records, strict=True)]


def push_frame(stack, frame):
    return np.concatenate([stack[1:], [frame]])


def generate_steps(replay, rng, count):
    """Steps whose frames change slightly, entirely or not at all, with terminations, life losses and truncations."""
    n = replay.num_envs
    frames, first = np.zeros((n, *replay.frame_shape), replay.dtype), np.ones(n, bool)
    end_probability = rng.choice([0.02, 0.2, 0.6])
    for _ in range(count):
        changed = rng.random(frames.shape) < rng.choice([0, 0.001, 0.02, 1])
        frames[changed] = rng.integers(256, size=changed.sum())  # in place, as some envs reuse their array
        actions = rng.integers(100, size=(n, *replay.action_shape)).astype(replay.action_dtype)
        yield frames, actions, rng.normal(size=(n, *replay.reward_shape)), rng.random(n) < end_probability, first
        first = rng.random(n) < end_probability


def generate_extras(replay, rng, count):
    return {name: rng.integers(3, size=(count, *shape)).astype(dtype) for name, (shape, dtype) in replay.extras.items()}


def generate_episode(replay, rng):
    length = rng.integers(1, min(replay.capacity, 8))
    return Episode(
        frames=rng.integers(3, size=(length + 1, *replay.frame_shape)).astype(replay.dtype),
        actions=rng.integers(100, size=(length, *replay.action_shape)).astype(replay.action_dtype),
        rewards=rng.normal(size=(length, *replay.reward_shape)),
        terminated=rng.random(length) < 0.3,
        truncated=np.zeros(length, bool),
        extras=generate_extras(replay, rng, length + 1),
    )


def add_random_steps(target, replay, rng, count, forms):
    """Adds random steps to the target, each in one of the forms, and yields after each."""
    n = replay.num_envs
    stacks = np.zeros((n, replay.stack, *replay.frame_shape), replay.dtype)
    for t, (frames, actions, rewards, terminated, first) in enumerate(generate_steps(replay, rng, count)):
        form = rng.choice(forms)
        if form == "episodes":
            target.add_episode(generate_episode(replay, rng))
            yield
            continue
        obs = stacks
        stacks = np.stack(
            [
                push_frame(np.zeros_like(obs[e]) if first[e] and form != "transitions" else obs[e], frames[e])
                for e in range(n)
            ]
        )
        if form == "transitions":
            for e in np.flatnonzero(first):
                obs[e] = make_irregular_stack(obs[e], frames[e], rng)
                stacks[e] = push_frame(obs[e], frames[e])
            for e in np.flatnonzero(rng.random(n) < 0.15):
                stacks[e] = make_irregular_stack(stacks[e], frames[e], rng)
            target.add_transitions(obs, actions, rewards, stacks, terminated, rng.random(n) < 0.1)
        else:
            options = {"extras": generate_extras(replay, rng, n)}
            if form == "same step" and t > 0:
                options["final_frames"] = [
                    np.flip(frames[e]) if first[e] and rng.random() < 0.8 else None for e in range(n)
                ]
                options["final_extras"] = dict(list(generate_extras(replay, rng, n).items())[::2])
            target.add(frames, actions, rewards, terminated, first, **options)
        yield


def make_irregular_stack(stack, frame, rng):
    """Zeros, zero padding, repeated padding, or random frames."""
    noise = rng.integers(256, size=stack.shape).astype(stack.dtype)
    choices = [np.zeros_like(stack), push_frame(np.zeros_like(stack), frame), np.stack([frame] * len(stack)), noise]
    return choices[rng.integers(4)]


def add_frame(replay, value, reward=0.0, terminated=False, first=False):
    """For one env: a frame filled with `value`, reached by the action `value`."""
    replay.add(np.full((1, *replay.frame_shape), value, replay.dtype), [value], [reward], [terminated], [first])


def make_chain_buffer(frames, capacity=None, **options):
    """One episode of frames 0, 1, 2, ..., so that transition i has the id and the action i."""
    replay = ReplayBuffer(capacity or frames, (3,), **{"seed": 0, "alpha": 1, **options})
    for value in range(frames):
        add_frame(replay, value, first=value == 0)
    return replay


def get_all_transitions(replay):
    """Each transition once, in the order of their ids."""
    return replay.get(replay.ids())


def are_batches_equal(a, b):
    return all(np.array_equal(x, y) for x, y in zip(a, b, strict=True))


def are_episodes_equal(a, b):
    return (
        are_batches_equal(a[:6], b[:6])
        and list(a.extras) == list(b.extras)
        and are_batches_equal(a.extras.values(), b.extras.values())
    )
