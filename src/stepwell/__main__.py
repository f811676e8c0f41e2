from _stepwell_run.command import main

if __name__ == "__main__":
    main()
