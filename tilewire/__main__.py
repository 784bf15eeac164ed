import signal


def launch() -> None:
    # Imports take a moment, in which Ctrl-C would end in a traceback.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from tilewire.cli.main import main

    signal.signal(signal.SIGINT, usual)
    main(prog_name="tilewire")


if __name__ == "__main__":
    launch()
