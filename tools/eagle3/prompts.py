"""Prompts to train on when none are given: every task about every topic."""

import itertools

TASKS = (
    "Explain {} to a beginner.",
    "What should I know about {}?",
    "Write a short story about {}.",
    "Give me five tips on {}.",
    "Why do people care about {}?",
    "Write an email to a friend about {}.",
    "What are the pros and cons of {}?",
    "Describe the history of {}.",
    "How can I learn more about {}?",
    "Write a Python function related to {}.",
    "Tell me some surprising facts about {}.",
    "Make a weekly plan for studying {}.",
)
TOPICS = """
    astronomy, baking, chess, democracy, electricity, farming, genetics, hiking, inflation, jazz, kindness, libraries,
    medicine, nutrition, oceans, painting, recycling, sleep, taxes, volcanoes, weather, yoga, databases, football,
    friendship, geometry, immigration, journalism, leadership, marketing, meditation, music, parenting, philosophy,
    photography, poetry, robots, running, statistics, teaching, travel, vaccines, dogs, cars, bridges, coffee, forests,
    encryption, banking, cinema, machine learning, climate change, ancient Rome, solar power, public speaking,
    remote work, video games, social media, prime numbers, sorting lists, job interviews, the internet, the human brain,
    saving money
"""


def default_prompts() -> list[str]:
    return [task.format(topic.strip()) for task, topic in itertools.product(TASKS, TOPICS.split(","))]
