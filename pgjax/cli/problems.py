"""`pgjax problems`."""

from pgjax.envs.finite import FiniteMDP
from pgjax.problems import catalogue


def problems() -> None:
    """List the problems that `compare` and `train` take by name."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("name", "S × A", "criterion"):
        table.add_column(heading, no_wrap=True)
    table.add_column("what it is")
    for name, entry in catalogue.BUILT_IN.items():
        env = entry.build()
        size = f"{env.num_states} × {env.num_actions}" if isinstance(env, FiniteMDP) else "LQR"
        kind, gamma = type(env.criterion).__name__.lower(), float(env.criterion.gamma)
        criterion = f"γ = {gamma:.3g}" if gamma < 1 else kind
        table.add_row(name, size, criterion, f"{entry.description} [dim]({entry.source})[/dim]")
    console = Console(highlight=False)
    console.print(table)
    console.print(
        f"\nGymnasium's tables: {', '.join(catalogue.GYMNASIUM_TABLES)}."
        "\nSampled only, with gymnax installed: any of its ids, such as CartPole-v1."
        "\nYour own MDP: np.savez('mdp.npz', transitions=..., rewards=..., initial=...)."
    )
