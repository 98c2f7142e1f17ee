from fsdp2_cookbook.cli import main

main()
