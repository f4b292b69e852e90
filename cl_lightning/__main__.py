from cl_lightning.cli import main

main()
